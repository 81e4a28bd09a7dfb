"""A rank of an Eggroll job. It finds torch.distributed initialised."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

rank = dist.get_rank()
total = torch.tensor([rank + 1])
dist.all_reduce(total)
print("joined", rank, dist.get_backend(), "store", os.environ["EGGROLL_DEEPSPEED_STORE_PORT"])
while not Path(sys.argv[1]).exists():
    time.sleep(0.05)

# The first rank and the last are on different nodes, and meet through the store.
ends = [0, dist.get_world_size() - 1]
group = dist.new_group(ends)
part = torch.tensor([rank + 1])
if rank in ends:
    dist.all_reduce(part, group=group)
dist.barrier()

summary = f"rank {rank}: total {total.item()}, part {part.item()}"
Path(os.environ["EGGROLL_DEEPSPEED_CONTAINER_MODELS_DIR"], "summary").write_text(summary)
Path(os.environ["EGGROLL_DEEPSPEED_CONTAINER_LOGS_DIR"], "INFO.log").write_text(summary + "\n")
