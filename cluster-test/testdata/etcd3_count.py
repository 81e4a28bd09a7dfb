"""Uses python-etcd3, which retries nothing, at HOST:PORT: a batch of puts for each line of input."""

import sys

import etcd3

host, port = sys.argv[1].rsplit(":", 1)
client = etcd3.client(host, int(port))
lease = client.lease(600)
events, _ = client.watch("count")

count = 0
for line in sys.stdin:
    while count < int(line):
        count += 1
        client.put("count", str(count), lease=lease)
        value, meta = client.get("count")
        event = next(events)
        assert (int(value), meta.version, int(event.value), event.version) == (count,) * 4
        assert [reply.TTL for reply in lease.refresh()] == [600]
    print("reached", count, flush=True)
