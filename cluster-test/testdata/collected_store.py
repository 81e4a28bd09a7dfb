"""Forms a subgroup after the store that formed the world has left Python's hands."""

import gc
import os

import torch
import torch.distributed as dist


def form_world() -> None:
    """Leave the process group with the only reference to its store."""
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)
    dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))


form_world()
gc.collect()
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total, group=dist.new_group([0, 1]))
print("sum", total.item())
dist.destroy_process_group()
