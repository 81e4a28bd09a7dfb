"""Uses the release's Python package below the prefix in argv[1], until the file in argv[2] exists."""

import itertools
import os
import sys
import time

from muster_rdzv.areal import MusterNameRecordRepository
from muster_rdzv.worker import Worker

prefix, stop = sys.argv[1:]
names = MusterNameRecordRepository()
names.add(f"{prefix}/alive", "yes", keepalive_ttl=30)
with Worker(f"{prefix}/trial", "worker") as worker:
    for step in itertools.count(1):
        # This fails if it is applied twice.
        names.add(f"{prefix}/step", str(step))
        assert names.get(f"{prefix}/step") == str(step)
        names.delete(f"{prefix}/step")
        assert names.get(f"{prefix}/alive") == "yes"
        worker.set_status("RUNNING")
        print("step", step, flush=True)
        if os.path.exists(stop):
            break
        time.sleep(0.1)
names.reset()
