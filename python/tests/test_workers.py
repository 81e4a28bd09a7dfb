"""What the back end tells the sidecar of its workers."""

import signal
from types import SimpleNamespace
from unittest.mock import Mock

from muster_rdzv._torchrun.workers import Workers
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std


def test_nothing_is_sent_after_the_final_description(tmp_path):
    sidecar = Mock()
    logs = DefaultLogsSpecs(str(tmp_path), redirects=Std.ERR)
    workers = Workers(sidecar, SimpleNamespace(env=[{}, {}]), logs, runs_function=False)
    files = workers.reify({0: {}, 1: {}}).stderrs
    handlers = {rank: Mock(**{"proc.poll.return_value": code}) for rank, code in enumerate([1, -signal.SIGKILL])}
    workers.watch(Mock(subprocess_handlers=handlers, pids=lambda: {0: 0, 1: 0}), Mock())
    workers.observe(final=True)
    with open(files[0], "w") as stderr:
        stderr.write("from a process that the worker left behind")
    workers.observe()
    workers.close()

    sidecar.send.assert_called_once()
    assert [rank["exit_code"] for rank in sidecar.send.call_args.kwargs["ranks"]] == [1, -signal.SIGKILL]
