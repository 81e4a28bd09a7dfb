"""Fit y = 3x + 2. Each rank has one point, so no rank could find the line alone."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--model", type=Path, required=True, help="the folder to save the model in")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    x = torch.linspace(-1, 1, size)[rank].reshape(1, 1)
    line = nn.Linear(1, 1)
    model = DistributedDataParallel(line)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for _ in range(args.steps):
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.mse_loss(model(x), 3 * x + 2))
        optimizer.step()

    print(f"rank {rank} of {size}: y = {line.weight.item():.3f}x + {line.bias.item():.3f}")
    if rank == 0:
        torch.save(line.state_dict(), args.model / "line.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
