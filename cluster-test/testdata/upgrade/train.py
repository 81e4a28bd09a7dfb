"""Trains until the file in argv[1] exists. Every step also goes through the store, and checks its answer."""

import hashlib
import itertools
import os
import sys
import time

import torch
import torch.distributed as dist

rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)
dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)

weights = torch.zeros(4)
for step in itertools.count(1):
    gradient = weights - torch.rand(4, generator=torch.Generator().manual_seed(step * world_size + rank))
    dist.all_reduce(gradient)
    weights -= 0.1 * gradient
    assert store.add(f"steps/{rank}", 1) == step
    if rank == 0:
        store.set(f"go on/{step}", "no" if os.path.exists(sys.argv[1]) else "yes")
    print("step", step, flush=True)
    if store.get(f"go on/{step}") == b"no":
        break
    time.sleep(0.1)

dist.barrier(group=dist.new_group())
digest = hashlib.sha256(repr(weights.tolist()).encode()).hexdigest()[:16]
print(f"rank {rank} of {world_size} finished: {step} steps, weights {digest}", flush=True)
dist.destroy_process_group()
