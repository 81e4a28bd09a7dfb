"""Form a process group with rank 1 late, then fail, until the given number of restarts."""

import os
import sys
import time

import torch
import torch.distributed as dist

restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
rank = int(os.environ["RANK"])
if rank == 1:
    time.sleep(1)  # rank 0 would meanwhile read the last round's address, were it still there
dist.init_process_group("gloo")
total = torch.tensor(restarts)
dist.all_reduce(total)
assert total.item() == restarts * dist.get_world_size()
print(f"round {restarts + 1} agreed")
failing = restarts < int(sys.argv[1])
if failing and rank == 1:
    print("giving up", file=sys.stderr)
dist.barrier()
if failing:
    if rank == 1:
        os._exit(7)
    time.sleep(600)
dist.destroy_process_group()
