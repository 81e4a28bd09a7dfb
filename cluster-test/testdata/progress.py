"""Take steps together and report progress: for ever at first, and briefly after a restart."""

import itertools
import os
import time
from pathlib import Path

import torch.distributed as dist

dist.init_process_group("gloo")
for step in itertools.count() if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" else range(10):
    dist.barrier()
    Path(os.environ["MUSTER_PROGRESS_FILE"]).touch()
    if step == 3:
        print("under way")
    time.sleep(0.05)
dist.destroy_process_group()
