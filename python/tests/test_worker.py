import signal

import pytest
from conftest import TIMEOUT, eventually
from muster_rdzv.worker import Worker

RUNNING = """
import os, sys
from muster_rdzv.worker import Worker
with Worker(sys.argv[1], "trainer/0", address="host:1", ttl=2) as worker:
    worker.set_status("RUNNING")
    if os.fork() == 0:
        sys.exit()  # the child leaves the block, and is not the worker
    os.wait()
    print("running")
    sys.stdin.read()
"""


def shown(member, trial):
    (worker,) = member.json("trial", "show", trial)["workers"]
    return worker


def test_status_and_address_share_one_lease_and_come_back_when_cleared(member, trial):
    with Worker(trial, "trainer/0", address="host:1", ttl=2, endpoints=[member.endpoint]) as worker:
        worker.set_status("PAUSED")
        member.muster("trial", "clear", trial)

        def leases():
            return {member.json("get", f"{trial}/{key}/trainer/0").get("lease") for key in ("status", "workers")}

        eventually(lambda: len(found := leases()) == 1 and None not in found)
        assert shown(member, trial)["status"] == "PAUSED"
    assert shown(member, trial) == {"name": "trainer/0", "status": "COMPLETED", "liveness": "unleased"}
    with pytest.raises(RuntimeError, match="closed"):
        worker.set_status("RUNNING")


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (OSError(), "ERROR"),
        (KeyboardInterrupt(), "INTERRUPTED"),
        (SystemExit(0), "COMPLETED"),
        (SystemExit(1), "ERROR"),
    ],
)
def test_the_last_status_says_how_the_block_ended(member, trial, error, status):
    with pytest.raises(type(error)), Worker(trial, "w", endpoints=member.endpoint):
        assert shown(member, trial) == {"name": "w", "status": "READY", "liveness": "live"}
        raise error
    assert shown(member, trial)["status"] == status


SIGNALLED = """
import signal, sys
from muster_rdzv._store import Store
from muster_rdzv.worker import Worker
worker, put = Worker(sys.argv[1], "w"), Store.put
signal.signal(signal.SIGTERM, lambda *_: worker.close("INTERRUPTED"))
def signalled_put(*args, **options):
    Store.put = put
    signal.raise_signal(signal.SIGTERM)
    return put(*args, **options)
Store.put = signalled_put
worker.set_status("RUNNING")
"""


def test_a_signal_handler_may_close_in_the_middle_of_a_write(member, trial, spawn):
    assert spawn(SIGNALLED, trial).wait(TIMEOUT) == 0
    assert shown(member, trial) == {"name": "w", "status": "INTERRUPTED", "liveness": "unleased"}


@pytest.mark.parametrize("goes_on", [True, False], ids=["and goes on", "and exits at once"])
def test_a_frozen_worker_is_lost_until_it_wakes(member, trial, spawn, goes_on):
    child = spawn(RUNNING, trial)
    assert child.stdout.readline() == "running\n"
    child.send_signal(signal.SIGSTOP)
    lost = eventually(lambda: (worker := shown(member, trial))["liveness"] == "lost" and worker)
    assert (lost["status"], lost["last_status"], lost["address"]) == ("LOST", "RUNNING", "host:1")
    if goes_on:
        child.send_signal(signal.SIGCONT)
        back = {"name": "trainer/0", "status": "RUNNING", "address": "host:1", "liveness": "live"}
        eventually(lambda: shown(member, trial) == back)
    child.stdin.close()
    child.send_signal(signal.SIGCONT)
    assert child.wait(TIMEOUT) == 0
    assert shown(member, trial) == {"name": "trainer/0", "status": "COMPLETED", "liveness": "unleased"}


@pytest.mark.parametrize(
    ("options", "message"),
    [({"trial": "ppo"}, "USER/EXPERIMENT/TRIAL"), ({"ttl": 0}, "TTL"), ({"endpoints": "host"}, "host:port")],
)
def test_bad_input_is_named(member, trial, options, message):
    with pytest.raises(ValueError, match=message):
        Worker(**{"trial": trial, "name": "w", "endpoints": member.endpoint, **options})
