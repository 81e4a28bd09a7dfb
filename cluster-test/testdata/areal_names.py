"""Exercise a name-record repository, and fail at its first error.

    areal_names.py race|steady ENDPOINTS [AREAL_PATH]

With AREAL_PATH it is AReaL's own etcd class, and otherwise muster's.
"""

import logging
import select
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from unittest.mock import MagicMock

workload, endpoints, *areal_path = sys.argv[1:]

if areal_path:
    # AReaL's file runs as it is. What it imports for training and for Ray is stood in for.
    for name in "ray", "torch", "torch.distributed", "areal.infra.platforms":
        sys.modules[name] = MagicMock()
    sys.modules["areal"] = ModuleType("areal")
    sys.modules["areal"].__path__ = [areal_path[0] + "/areal"]
    sys.modules["areal.utils.logging"] = logging
    from areal.utils.name_resolve import Etcd3NameRecordRepository, NameEntryExistsError, NameEntryNotFoundError

    def connect(_first=0):
        host, port = endpoints.split(":")
        return Etcd3NameRecordRepository(host=host, port=int(port))
else:
    from muster_rdzv.areal import MusterNameRecordRepository, NameEntryExistsError, NameEntryNotFoundError

    def connect(first=0):
        members = endpoints.split(",")
        return MusterNameRecordRepository(members[first:] + members[:first])


def raises(error, call, *args):
    try:
        call(*args)
    except error:
        return True
    return False


def race():
    """Run as many races as each line of input says."""
    racers = [connect(first) for first in range(4)]
    start, done = threading.Barrier(len(racers)), 0

    def wins(repository):
        start.wait()
        return not raises(NameEntryExistsError, repository.add, f"race/{done}", "same", False)

    with ThreadPoolExecutor(len(racers)) as pool:
        for line in sys.stdin:
            for _ in range(int(line)):
                winners = sum(pool.map(wins, racers))
                assert winners == 1, f"race {done} had {winners} winners"
                done += 1
                print("round", done, flush=True)


def steady():
    """Use every method until the input ends, with a watch and a wait open all the while."""
    repository, gone = connect(), threading.Event()
    repository.add("u/e/t/watched", "up", keepalive_ttl=3600)
    repository.watch_names(["u/e/t/watched"], gone.set)
    waited = []
    waiter = threading.Thread(target=lambda: waited.append(repository.wait("u/e/t/late")), daemon=True)
    waiter.start()
    if not areal_path:  # AReaL's own class renews no lease
        repository.add("u/e/t/leased", "up", keepalive_ttl=6)

    for done in range(1, 100_000):
        repository.add("u/e/t/round/key", done)
        assert raises(NameEntryExistsError, repository.add, "u/e/t/round/key", "other")
        server = repository.add_subentry("u/e/t/round/servers", "host:1")
        assert repository.get("u/e/t/round/key") == str(done)
        assert repository.get_subtree("u/e/t/round") == sorted([str(done), "host:1"])
        repository.delete("u/e/t/round/key")
        assert repository.find_subtree("u/e/t/round") == [server]
        repository.clear_subtree("u/e/t/round")
        assert raises(NameEntryNotFoundError, repository.get, server)
        print("round", done, flush=True)
        if select.select([sys.stdin], [], [], 0)[0]:
            break

    assert not gone.is_set() and not waited
    repository.add("u/e/t/late", "here")
    repository.delete("u/e/t/watched")
    gone.wait()
    waiter.join()
    assert waited == ["here"]
    repository.reset()
    assert repository.find_subtree("u/e/t") == []


{"race": race, "steady": steady}[workload]()
