"""All-reduce without pause. At each gate that the test opens, make a new group, which needs the store."""

import os
import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
attempt = os.environ["MUSTER_ATTEMPT"]
print(f"attempt {attempt} began as process {os.getpid()}")
for gate in sys.argv[1:]:
    opened = torch.zeros(1)
    while not opened.item():
        opened[0] = os.path.exists(os.path.join(os.environ["DIR"], gate))
        dist.all_reduce(opened)
        time.sleep(0.05)
    total = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(total, group=dist.new_group())
    print(f"attempt {attempt} passed {gate} with sum {total.item()}")
dist.destroy_process_group()
