"""Runs every TCPStore operation through PyTorch's client against HOST:PORT."""

import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch.distributed as dist

host, port = sys.argv[1].rsplit(":", 1)
LONG, SHORT = timedelta(minutes=2), timedelta(milliseconds=50)


def connect(world_size=None):
    return dist.TCPStore(host, int(port), world_size, is_master=False, timeout=LONG)


def fails(error, call, *args):
    try:
        call(*args)
    except error:
        return True
    return False


def values(store):
    assert store.num_keys() == 1, "the client's own init/"
    store.set("empty", "")
    large = bytes(range(256)) * (8 << 12)
    store.set("large", large)
    assert store.get("large") == large
    store.multi_set(["a", "b/", "a"], ["1", "2", "3"])
    store.append("a", "4")
    assert store.multi_get(["b/", "a", "empty"]) == [b"2", b"34", b""]
    assert store.add("a", -40) == -6
    assert store.check(["a", "empty"]) and not store.check(["a", "b"])
    assert [store.delete_key("large"), store.delete_key("large")] == [True, False]
    assert store.num_keys() == 4
    if hasattr(store, "list_keys"):
        assert sorted(store.list_keys()) == ["a", "b/", "empty"]


def swaps(store):
    assert store.compare_set("owner", "nobody", "x") == b"nobody"
    assert store.compare_set("owner", "", "me") == b"me"
    assert store.compare_set("owner", "you", "x") == b"me"
    assert store.compare_set("owner", "me", "you") == b"you"


def waits(store):
    assert fails(RuntimeError, store.wait, ["later"], SHORT)
    with ThreadPoolExecutor() as pool:
        value = pool.submit(connect().get, "later")
        store.set("later", "now")
        assert value.result() == b"now"


def queues(store):
    store.queue_push("work", "first")
    store.queue_push("work", "second")
    assert store.queue_len("work") == 2
    assert [store.queue_pop("work"), store.queue_pop("work")] == [b"first", b"second"]
    assert fails(dist.QueueEmptyError, store.queue_pop, "work", False)


def barriers(store):
    assert fails(dist.DistStoreError, store.barrier, "gate", 4, SHORT)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: connect().barrier("gate", 4), range(3)))
    assert store.get("gate") == b"4"


def errors(store):
    assert fails(RuntimeError, connect().add, "owner", 1)
    assert store.get("owner") == b"you"


def main():
    store = connect(world_size=2)
    for group in (values, swaps, waits, errors):
        group(store)
    # Older releases lack these.
    if hasattr(store, "queue_push"):
        queues(store)
    if hasattr(store, "barrier"):
        barriers(store)
    print("all passed")


main()
