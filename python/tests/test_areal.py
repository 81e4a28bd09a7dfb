import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import TIMEOUT, eventually
from muster_rdzv import _gateway
from muster_rdzv._gateway import Gateway
from muster_rdzv.areal import MusterNameRecordRepository, NameEntryExistsError, NameEntryNotFoundError


@pytest.fixture
def connect(member):
    made = []

    def make():
        made.append(MusterNameRecordRepository(member.endpoint))
        return made[-1]

    yield make
    for repository in made:
        repository.reset()


@pytest.fixture
def repository(connect):
    return connect()


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield "{}:{}".format(*reserved.getsockname())


def test_add_get_and_delete(repository, member, trial):
    repository.add(f"./{trial}//键/", "")
    assert repository.get(f"{trial}/键") == ""
    with pytest.raises(NameEntryExistsError):
        repository.add(f"{trial}/键", "other")
    repository.add(f"{trial}/键", 7, replace=True)
    assert member.muster("get", f"{trial}/键") == "7\n"
    repository.delete(f"{trial}/键/")
    for call in repository.get, repository.delete:
        with pytest.raises(NameEntryNotFoundError):
            call(f"{trial}/键")
    assert member.muster("ls", ".muster") == "", "no receipt is left"
    with pytest.raises(ValueError, match="name"):
        repository.clear_subtree("")


def test_subtrees_end_at_path_boundaries(repository, trial):
    for name in f"{trial}0/a", f"{trial}-b/a", f"{trial}0":
        repository.add(name, "neighbour")
    repository.add(trial, "root")
    below = repository.add_subentry(f"{trial}/gen_servers/", "below", keepalive_ttl=60)
    assert repository.find_subtree(trial + "/") == [trial, below]
    assert repository.get_subtree(trial) == ["below", "root"]
    repository.clear_subtree(trial)
    assert repository.get_subtree(trial.rpartition("/")[0]) == ["neighbour"] * 3


def test_reset_spares_what_is_to_stay_and_what_another_replaced(connect, trial):
    first, second = connect(), connect()
    first.add(f"{trial}/plain", 1)
    first.add(f"{trial}/leased", 1, keepalive_ttl=60)
    first.add(f"{trial}/kept", 1, keepalive_ttl=60)
    first.add(f"{trial}/kept", 2, delete_on_exit=False, replace=True)
    first.add(f"{trial}/taken", 1)
    second.add(f"{trial}/taken", 2, replace=True)
    first.reset()
    assert first.find_subtree(trial) == [f"{trial}/kept", f"{trial}/taken"]


def test_racers_with_one_value_have_one_winner_though_every_first_reply_is_lost(connect, trial, monkeypatch):
    exchange, seen = _gateway._exchange, set()

    def lossy(member, path, request, token, timeout):
        for answer in exchange(member, path, request, token, timeout):
            if (call := (threading.get_ident(), path, str(request))) not in seen:
                seen.add(call)
                raise ConnectionResetError
            yield answer

    def wins(repository, name):
        try:
            repository.add(name, "same", delete_on_exit=False)
        except NameEntryExistsError:
            return False
        return True

    racers = [connect() for _ in range(4)]
    monkeypatch.setattr(_gateway, "_exchange", lossy)
    with ThreadPoolExecutor(len(racers)) as pool:
        for race in range(10):
            assert sum(pool.map(wins, racers, [f"{trial}/{race}"] * len(racers))) == 1
    racers[0].delete(f"{trial}/0")  # a plain retry would find nothing to delete


def test_a_copy_of_a_write_that_arrives_late_does_nothing(repository, trial, monkeypatch):
    sent, call = [], Gateway.call
    with monkeypatch.context() as patch:
        patch.setattr(Gateway, "call", lambda *args: sent.append(args) or call(*args))
        repository.add(trial, "old", replace=True)
    repository.add(trial, "new", replace=True)
    grant, write, _revoke = sent
    call(*grant)
    with pytest.raises(ValueError, match="lease not found"):
        call(*write)
    assert repository.get(trial) == "new"


def test_wait_is_woken_even_by_a_record_that_is_gone_again(connect, trial, monkeypatch):
    waiter, writer = connect(), connect()
    for timeout in 0, -1, 0.1:
        with pytest.raises(TimeoutError, match=trial):
            waiter.wait(trial, timeout=timeout)
    stream = Gateway.stream

    def blink_then_stream(*args):
        writer.add(trial, "brief")
        writer.delete(trial)
        return stream(*args)

    monkeypatch.setattr(Gateway, "stream", blink_then_stream)
    assert waiter.wait(trial, timeout=TIMEOUT, poll_frequency=10 * TIMEOUT) == "brief"


def test_watch_names_calls_back_when_the_last_has_gone(repository, trial):
    names, left = [f"{trial}/{i}" for i in range(3)], []
    with ThreadPoolExecutor() as pool:
        watching = pool.submit(repository.watch_names, names, lambda: left.append(repository.get_subtree(trial)))
        for name in names:
            repository.add(name, "first")
        watching.result(TIMEOUT)
    repository.delete(names[1])
    repository.add(names[1], "second")
    repository.add(names[2], "changed", replace=True)
    repository.delete(names[0])
    repository.delete(names[2])
    assert eventually(lambda: left) == [["second"]]


def test_a_watch_outlives_a_stream_that_is_reset(repository, trial, monkeypatch):
    exchange, reset, gone = _gateway._exchange, threading.Event(), threading.Event()

    def resetting(member, path, request, token, timeout):
        if path == "watch" and not reset.is_set():
            reset.set()
            _gateway._unwrap({"error": {"code": 13, "message": "stream terminated by RST_STREAM"}}, failed=False)
        yield from exchange(member, path, request, token, timeout)

    monkeypatch.setattr(_gateway, "_exchange", resetting)
    repository.add(trial, "up")
    repository.watch_names(trial, gone.set)
    assert reset.wait(TIMEOUT)
    repository.delete(trial)
    assert gone.wait(TIMEOUT)


HOLDER = """
import os, sys
from muster_rdzv.areal import MusterNameRecordRepository
trial, repository = sys.argv[1], MusterNameRecordRepository()
repository.add(trial + "/plain", "parent")
repository.add(trial + "/leased", "parent", keepalive_ttl=4)
if os.fork() == 0:
    repository.add(trial + "/child", repository.get(trial + "/plain"), keepalive_ttl=2)
    sys.exit()
assert os.wait()[1] == 0
print("ready")
sys.stdin.read()
"""


def test_a_lease_is_renewed_and_a_forked_child_takes_only_its_own_records(repository, member, trial, spawn):
    holder = spawn(HOLDER, trial)
    assert holder.stdout.readline() == "ready\n"
    before = member.json("get", f"{trial}/leased")
    member.muster("set", "--ttl=6s", f"{trial}-clock", "")
    expired = threading.Event()
    repository.watch_names(f"{trial}-clock", expired.set)
    assert expired.wait(TIMEOUT)
    assert repository.find_subtree(trial) == [f"{trial}/leased", f"{trial}/plain"]
    assert member.json("get", f"{trial}/leased") == before

    holder.send_signal(signal.SIGSTOP)
    eventually(lambda: repository.find_subtree(trial) == [f"{trial}/plain"])
    holder.send_signal(signal.SIGCONT)
    assert repository.wait(f"{trial}/leased", TIMEOUT) == "parent"
    holder.stdin.close()
    assert holder.wait(TIMEOUT) == 0
    assert member.json("trial", "show", trial) == {}, "nothing is left, and nothing is lost"


def test_a_member_that_is_down_is_passed_over_or_named(member, trial, closed_port):
    assert MusterNameRecordRepository(f"{closed_port}, http://{member.endpoint}/\r\n").get_subtree(trial) == []
    with pytest.raises(ConnectionError, match=f"{closed_port}: .*refused"):
        MusterNameRecordRepository([closed_port], timeout=1).get(trial)
