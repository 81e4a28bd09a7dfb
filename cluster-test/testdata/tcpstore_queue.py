"""Consumes a queue with PyTorch's blocking pop, on each HOST:PORT, and pushes a batch for each line of input."""

import sys
import threading
from datetime import timedelta
from queue import Queue

import torch.distributed as dist

addresses = sys.argv[1:]
results: Queue[str] = Queue()


def connect(address, seconds):
    host, port = address.rsplit(":", 1)
    store = dist.TCPStore(host, int(port), is_master=False, timeout=timedelta(minutes=2))
    store.set_timeout(timedelta(seconds=seconds))
    return store


def consume(store):
    while True:
        try:
            item = store.queue_pop("work").decode()
        except dist.QueueEmptyError:
            item = "QueueEmptyError"
        except dist.DistStoreError:
            continue  # it timed out
        results.put(item)
        if item == "stop":
            return


# On each proxy, one consumer has a long timeout and one times out again and again.
stores = [connect(address, seconds) for address in addresses for seconds in (120, 0.05)]
consumers = [threading.Thread(target=consume, args=(store,), daemon=True) for store in stores]
for consumer in consumers:
    consumer.start()

producer = connect(addresses[0], 120)
count = 0
for line in sys.stdin:
    while count < int(line):
        count += 1
        producer.queue_push("work", str(count))
        got = results.get()
        assert got == str(count), f"item {count} was pushed, and a consumer got {got}"
    print("reached", count, flush=True)

for _ in consumers:
    producer.queue_push("work", "stop")
assert [results.get() for _ in consumers] == ["stop"] * len(consumers)
for consumer in consumers:
    consumer.join()
print("items:", count, "left:", producer.queue_len("work"), "keys:", producer.num_keys())
