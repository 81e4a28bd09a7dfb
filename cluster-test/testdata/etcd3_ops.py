"""Uses python-etcd3 at HOST:PORT."""

import sys

import etcd3

host, port = sys.argv[1].rsplit(":", 1)
client = etcd3.client(host, int(port))
events, cancel = client.watch_prefix("py/")

lease = client.lease(600)
client.put("py/a", "1", lease=lease)
client.put("py/b", "2")
value, meta = client.get("py/a")
assert (value, meta.version, meta.lease_id) == (b"1", 1, lease.id)
assert [value for value, _ in client.get_prefix("py/", sort_order="descend")] == [b"2", b"1"]
assert client.replace("py/b", "2", "3") and not client.replace("py/b", "2", "4")
assert not client.put_if_not_exists("py/b", "5")
assert [reply.TTL for reply in lease.refresh()] == [600]
assert list(lease.keys) == [b"py/a"]
lease.revoke()
assert client.get("py/a") == (None, None)

seen = [(type(event).__name__, event.key, event.value) for event in (next(events) for _ in range(4))]
assert seen == [
    ("PutEvent", b"py/a", b"1"),
    ("PutEvent", b"py/b", b"2"),
    ("PutEvent", b"py/b", b"3"),
    ("DeleteEvent", b"py/a", b""),
], seen
cancel()

with client.lock("py", ttl=600) as lock:
    assert lock.is_acquired() and not client.lock("py").acquire(timeout=0)
assert client.status().leader.id in [member.id for member in client.members]
assert list(client.list_alarms()) == []
client.defragment()

# A watch from before the start of history fails with the first usable revision, and does not hang.
oldest = client.put("py/b", "6").header.revision
client.compact(oldest)
try:
    next(client.watch("py/b", start_revision=oldest - 2)[0])
except etcd3.exceptions.RevisionCompactedError as error:
    assert error.compacted_revision == oldest
else:
    raise AssertionError("a compacted revision was watched")
assert next(client.watch("py/b", start_revision=oldest)[0]).value == b"6"
print("done")
