"""Sums the ranks of a gloo group, once the file named on the command line exists."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
print("formed", flush=True)
while not Path(sys.argv[1]).exists():
    time.sleep(0.05)
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
print("sum", total.item())
dist.destroy_process_group()
