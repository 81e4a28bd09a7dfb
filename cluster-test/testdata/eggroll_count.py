"""Uses Eggroll's own store client at HOST:PORT, a batch of adds for each line of input."""

import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from eggroll.config import Config
from eggroll.deepspeed.store.client import EggrollStore

host, port = sys.argv[1].rsplit(":", 1)
store = EggrollStore(Config().load_default(), host, port, "job")

try:
    store.get("last", timedelta(milliseconds=10))
except RuntimeError as error:
    assert str(error) == "Socket Timeout"
else:
    raise AssertionError("a missing key was found")

with ThreadPoolExecutor() as pool:
    parked = pool.submit(store.get, "last", timedelta(minutes=5))
    count = 0
    for line in sys.stdin:
        while count < int(line):
            count += 1
            total = store.add("count", 1)
            assert total == count, f"add number {count} returned {total}"
        assert store.set("batch", line.encode()) is not None
        assert store.get("batch") == line.encode()
        print("reached", count, flush=True)
    store.set("last", bytes(5 << 20))
    assert parked.result() == bytes(5 << 20)

print("adds:", int.from_bytes(store.get("count"), "big"))
assert [store.destroy().success, store.destroy().success] == [True, False]
