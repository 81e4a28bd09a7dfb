"""The parts of the torchrun back end that need neither torch nor muster."""

import sys

import pytest
from muster_rdzv._torchrun import options
from muster_rdzv._torchrun.output import LogFile, Relay


def test_conf_takes_seconds_units_and_the_settings_of_c10d():
    conf = {"timeout": 900, "is_host": "0", "last_call_timeout": "2.5", "node-ttl": "1m", "health_check": "a=1 check"}
    assert options.conf_flags(conf) == ["--last-call=2.5s", "--node-ttl=1m", "--health-check=a=1 check"]


def test_an_endpoints_port_is_optional():
    flags = options.endpoint_flags("a, b:1,[::1],[::1]:2,http://c:3/")
    assert [flag.partition("=")[2] for flag in flags] == ["a:2379", "b:1", "[::1]:2379", "[::1]:2", "http://c:3/"]


def test_the_local_address_may_be_ipv6():
    assert options.address_flags("[::1]") == ["--advertise-addr=::1"]


@pytest.mark.parametrize(
    "argv, restarts, flags",
    [
        (["/bin/torchrun", "train.py", "--max-retries=1"], 0, []),
        (["/bin/torchrun", "--max_restarts", "0", "train.py"], 0, ["--max-restarts=0"]),
        (["/bin/torchrun", "--max-restarts=5", "train.py"], 5, ["--max-restarts=5"]),
        (["own_launcher.py"], 0, ["--max-restarts=0"]),
    ],
)
def test_only_torchruns_default_of_no_restarts_gives_way(monkeypatch, argv, restarts, flags):
    monkeypatch.setattr(sys, "argv", argv)
    monkeypatch.delenv("PET_MAX_RESTARTS", raising=False)
    assert options.restart_flags(restarts) == flags


def test_only_torchruns_default_grace_gives_way_to_a_schedulers(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["/bin/torchrun", "train.py"])
    assert options.grace_flags(30) == []
    assert options.grace_flags(90) == ["--shutdown-grace=90s"]
    monkeypatch.setattr(sys, "argv", ["/bin/torchrun", "--shutdown_timeout=30", "train.py"])
    assert options.grace_flags(30) == ["--shutdown-grace=30s"]


def test_a_relay_passes_on_every_byte_and_keeps_the_last_lines(tmp_path):
    written = b"".join(b"line %d\r\n" % i for i in range(50_000)) + b"\xff unfinished"
    with open(tmp_path / "console", "wb") as console:
        relay = Relay(str(tmp_path / "pipe"), console.fileno())
        with open(relay.path, "wb") as worker:
            worker.write(written)
        relay.close()
    assert (tmp_path / "console").read_bytes() == written
    want = [f"line {i}" for i in range(49_981, 50_000)] + ["\ufffd unfinished"]
    assert relay.tail().lines.split("\n") == want
    assert LogFile(str(tmp_path / "console")).tail().lines.split("\n") == want
