"""Train a small model with DistributedDataParallel.

This is an ordinary torchrun script, which knows nothing of muster:

    muster run --nproc-per-node 2 -- python examples/train.py

Every rank ends by printing a digest of its weights. With --checkpoint, on a file
system that all nodes share, a restarted job resumes, on any number of ranks.
"""

import argparse
import hashlib
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FEATURES = 16
BATCH = 32


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a small model with DistributedDataParallel.")
    parser.add_argument("--steps", type=int, default=200, help="how many steps to train for")
    parser.add_argument("--checkpoint", type=Path, help="a file to save to, and to resume from")
    parser.add_argument("--save-every", type=int, default=20, help="steps between reports and checkpoints")
    parser.add_argument("--step-seconds", type=float, default=0, help="make each step this much slower")
    return parser.parse_args()


def batch(step: int, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Draw one rank's share of one step's data."""
    generator = torch.Generator().manual_seed(step * 100_003 + rank)
    inputs = torch.randn(BATCH, FEATURES, generator=generator)
    return inputs, inputs.sin().sum(dim=1, keepdim=True)


def save(path: Path, state: dict[str, object]) -> None:
    """Replace the checkpoint in one step, so that a crash never leaves half of one."""
    partial = path.with_name(path.name + ".partial")
    torch.save(state, partial)
    os.replace(partial, path)


def digest(model: nn.Module) -> str:
    weights = nn.utils.parameters_to_vector(model.parameters())
    return hashlib.sha256(repr(weights.tolist()).encode()).hexdigest()[:16]


def main() -> None:
    args = parse_args()
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(rank)  # the ranks start apart; only DDP brings them together
    model = nn.Sequential(nn.Linear(FEATURES, 64), nn.Tanh(), nn.Linear(64, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    done = 0
    if args.checkpoint and args.checkpoint.exists():
        state = torch.load(args.checkpoint)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
    parallel = DistributedDataParallel(model)
    print(f"rank {rank} of {world_size} starts after step {done}")

    for step in range(done + 1, args.steps + 1):
        inputs, targets = batch(step, rank)
        loss = nn.functional.mse_loss(parallel(inputs), targets)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        time.sleep(args.step_seconds)
        if rank == 0 and step % args.save_every == 0:
            if args.checkpoint:
                save(args.checkpoint, {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step})
            print(f"step {step}: loss {loss.item():.3f}")

    # A new group needs the store again, long after start-up.
    evaluators = dist.new_group()
    inputs, targets = batch(0, rank)
    with torch.no_grad():
        loss = nn.functional.mse_loss(model(inputs), targets) / world_size
    dist.all_reduce(loss, group=evaluators)
    print(f"rank {rank} of {world_size} finished: test loss {loss.item():.3f}, weights {digest(model)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
