"""Appends and adds through PyTorch's client at HOST:PORT, a batch for each line of input."""

import sys
from datetime import timedelta

import torch.distributed as dist

host, port = sys.argv[1].rsplit(":", 1)
store = dist.TCPStore(host, int(port), is_master=False, timeout=timedelta(minutes=2))
# A connection's add is not sent until its append is confirmed. With two, both can lose their replies.
appender = store.clone()

count = 0
for line in sys.stdin:
    while count < int(line):
        count += 1
        appender.append("trail", f"{count},")
        total = store.add("count", 1)
        assert total == count, f"add number {count} returned {total}"
    print("reached", count, flush=True)

assert appender.get("trail").decode() == "".join(f"{n}," for n in range(1, count + 1))
print("adds:", int(store.get("count")), "appends:", store.get("trail").count(b","))
