"""Uses a rank's store as NCCL's monitor and watchdog threads do. The watchdog fires once a file exists."""

import os
import sys
import threading
import time

import torch.distributed as dist

store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)
group = dist.PrefixStore("default_pg", store)


def monitor():
    while not store.check(["exception_dump"]):
        time.sleep(0.01)
    print("the monitor read", store.get("exception_dump").decode(), flush=True)


thread = threading.Thread(target=monitor)
thread.start()
print("polling", flush=True)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.01)

assert not store.check(["exception_dump"])
assert not group.check(["remote_error:0"])
group.set("remote_error:0", "rank 0")
store.set("exception_dump", "rank 0")
thread.join()
print("the watchdog may abort", flush=True)
