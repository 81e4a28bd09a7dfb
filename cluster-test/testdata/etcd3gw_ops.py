"""Uses etcd3gw, a client of the JSON gateway, at HOST:PORT."""

import os
import sys

from etcd3gw.client import Etcd3Client

host, port = sys.argv[1].rsplit(":", 1)
client = Etcd3Client(host, int(port), api_path="/v3/")
events, cancel = client.watch_prefix("gw/")

lease = client.lease(600)
assert client.create("gw/a", "1", lease=lease) and not client.create("gw/a", "2")
assert client.put("gw/b", "2")
assert client.replace("gw/b", "2", "3") and not client.replace("gw/b", "2", "4")
assert [value for value, _ in client.get_prefix("gw/")] == [b"1", b"3"]
assert lease.refresh() == 600 and 0 < lease.ttl() < 600
assert lease.keys() == [b"gw/a"]
assert lease.revoke() and client.get("gw/a") == []

seen = [(event.get("type"), event["kv"]["key"]) for event in (next(events) for _ in range(4))]
assert seen == [(None, b"gw/a"), (None, b"gw/b"), (None, b"gw/b"), ("DELETE", b"gw/a")], seen
cancel()

with client.lock("gw", ttl=600) as lock:
    assert lock.is_acquired() and not client.lock("gw").acquire()
assert client.status()["leader"] in [member["ID"] for member in client.members()]
print("done", flush=True)
os._exit(0)  # The watch's thread may outlive its cancel.
