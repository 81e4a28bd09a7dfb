"""What the back end tells the sidecar of its workers."""

import signal
from types import SimpleNamespace
from unittest.mock import Mock

from muster_rdzv._torchrun.workers import Workers
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std


def test_a_killed_worker_failed_before_the_peer_that_noticed(tmp_path):
    sidecar = Mock(round_ended=False)
    logs = DefaultLogsSpecs(str(tmp_path), redirects=Std.ERR)
    workers = Workers(sidecar, SimpleNamespace(env=[{}, {}]), logs, runs_function=False)
    workers.reify({0: {}, 1: {}})
    handlers = {rank: Mock(**{"proc.poll.return_value": code}) for rank, code in enumerate([1, -signal.SIGKILL])}
    workers.watch(Mock(subprocess_handlers=handlers, pids=lambda: {0: 0, 1: 0}), Mock())
    workers.close()

    failures = sidecar.send.call_args.kwargs["verdict"]["failures"]
    assert min(failures, key=lambda failure: failure["at_unix_micros"])["what"] == "was killed by SIGKILL"
