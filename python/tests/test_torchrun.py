"""The back end through torch's launcher API, with a member of its own. cluster-test/ runs torchrun itself."""

import os
import re
import signal

import pytest
from muster_rdzv import BinaryNotFoundError
from muster_rdzv._torchrun import entry_point
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousConnectionError,
    RendezvousError,
    rendezvous_handler_registry,
)
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

rendezvous_handler_registry.register("muster", entry_point())


@pytest.fixture
def launch(tmp_path, monkeypatch):
    monkeypatch.delenv("MUSTER_ENDPOINTS", raising=False)
    monkeypatch.setenv("TORCHELASTIC_SIGNALS_TO_HANDLE", "")  # so that it is restored
    handlers = {sig: signal.getsignal(sig) for sig in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)}

    def launch(entrypoint, *args, **settings):
        defaults = dict(min_nodes=1, max_nodes=1, nproc_per_node=2, run_id="job", rdzv_backend="muster")
        config = LaunchConfig(logs_specs=DefaultLogsSpecs(str(tmp_path)), start_method="fork", **defaults | settings)
        return elastic_launch(config, entrypoint)(*args)

    yield launch
    for sig, handler in handlers.items():
        signal.signal(sig, handler)


def fail_once():
    if os.environ["MUSTER_ROUND"] == "1" and os.environ["RANK"] == "1":
        raise OSError("disk full")
    return os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_function_is_restarted_and_its_values_returned(launch, capfd):
    assert launch(fail_once) == {0: ("0", "1"), 1: ("1", "1")}
    report = r"round 1 ended: rank 1 on \S+ exited with status 1\n.*\n(  \| .*\n)+  \| OSError: disk full\n"
    assert re.search(report, capfd.readouterr().err)


def test_other_back_ends_are_left_alone(launch):
    launch("true")
    assert launch("true", rdzv_backend="c10d", rdzv_endpoint="127.0.0.1:0", local_addr="127.0.0.1") == {
        0: None,
        1: None,
    }


def test_an_unfit_node_says_why_the_run_never_formed(launch):
    with pytest.raises(RendezvousClosedError, match="sitting out: .*its health check exited with status 1: no GPU"):
        launch("true", rdzv_configs={"health_check": "echo no GPU; false", "join_timeout": 3})


@pytest.mark.parametrize(
    "settings, error, message",
    [
        ({"rdzv_configs": {"node_tll": "5"}}, ValueError, "'node_tll'.*It takes: .*node_ttl"),
        ({"rdzv_configs": {"node_ttl": "soon"}}, RendezvousError, '"soon" for "--node-ttl"'),
        ({"rdzv_configs": {"store": "remote"}}, RendezvousError, '"remote" is neither rank0 nor local$'),
        ({"max_nodes": 2, "run_id": "none"}, RendezvousError, "--rdzv-id is needed"),
    ],
)
def test_bad_settings_are_named(launch, settings, error, message):
    with pytest.raises(error, match=message):
        launch("true", **settings)


def test_a_missing_program_is_named(launch, monkeypatch, tmp_path):
    monkeypatch.setenv("MUSTER_BINARY", str(tmp_path / "nowhere"))
    with pytest.raises(BinaryNotFoundError, match="nowhere"):
        launch("true")


@pytest.mark.parametrize(
    "script, error, message",
    [
        ("exit 2", RendezvousConnectionError, "exited with status 2 before the job had a result"),
        ("echo hello", RendezvousError, "does not answer as muster would"),
        ('exec muster "$@" --protocol=0', RendezvousError, "install both from one release"),
    ],
)
def test_the_wrong_program_is_no_hang(launch, monkeypatch, tmp_path, script, error, message):
    program = tmp_path / "other"
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    monkeypatch.setenv("MUSTER_BINARY", str(program))
    with pytest.raises(error, match=message):
        launch("true")


def test_workers_stop_when_the_sidecar_dies(launch, monkeypatch, tmp_path):
    program, pid = tmp_path / "wrapper", tmp_path / "pid"
    program.write_text(f'#!/bin/sh\necho $$ >"{pid}"\nexec muster "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("MUSTER_BINARY", str(program))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with pytest.raises(RendezvousConnectionError, match="was killed by signal 9"):
        launch("sh", "-c", f'kill -9 $(cat "{pid}"); exec sleep 120', nproc_per_node=1)


def test_a_stalled_worker_is_quoted(launch):
    script = 'echo "loading batch 7" >&2; touch "$MUSTER_PROGRESS_FILE"; exec sleep 120'
    with pytest.raises(RendezvousClosedError, match=r"rank 0 on \S+ made no progress for .*\n.*\n  \| loading batch 7"):
        launch("sh", "-c", script, nproc_per_node=1, max_restarts=0, rdzv_configs={"progress_timeout": 3})


@pytest.mark.parametrize(
    "first, second, message",
    [
        ("echo Traceback >&2; touch $0; sleep 0.5; exit 3", "exit 1", r"rank 0 on \S+ exited with status 3"),
        ("echo reset >&2; touch $0; exit 1", "kill -9 $$", r"rank 1 on \S+ was killed by SIGKILL"),
    ],
)
def test_the_cause_is_named_and_not_the_first_exit(launch, tmp_path, first, second, message):
    script = tmp_path / "script"
    script.write_text(f"if [ $RANK = 0 ]; then {first}; fi; until [ -e $0 ]; do sleep 0.01; done; {second}")
    with pytest.raises(ChildFailedError, match=f"failed: {message}"):
        launch("sh", "-c", f'. "{script}"', str(tmp_path / "noticed"), max_restarts=0)
