"""Watch the workers that torchrun has started, and tell the sidecar their state."""

from __future__ import annotations

import contextlib
import os
import signal
import tempfile
import time
from typing import Any

from torch.distributed.elastic.multiprocessing import LogsDest, LogsSpecs, PContext

from muster_rdzv._torchrun.output import ErrorFile, LogFile, Relay
from muster_rdzv._torchrun.sidecar import Round, Sidecar
from muster_rdzv._torchrun.signals import StopSignals

# For this long after a worker's exit, its process id still stands for the group that it led.
_GROUP_SECONDS = 5


class Workers(LogsSpecs):
    """This node's workers in one round.

    It stands in for the agent's LogsSpecs, the one place where torchrun lets others
    add to each worker's environment and choose where its output goes.
    """

    def __init__(self, sidecar: Sidecar, round_: Round, logs: LogsSpecs, runs_function: bool) -> None:
        super().__init__()
        self._sidecar, self._round, self._logs = sidecar, round_, logs
        self._runs_function = runs_function
        self._pipes = tempfile.TemporaryDirectory(prefix="muster-stderr-")
        self._outputs: list[LogFile | Relay] = []
        self._context: Any = None
        self._exits: dict[int, tuple[int, float]] = {}  # by local rank: exit code, and when it was seen
        self._described: object = None
        self._stopped = False
        self._finished = False

    @property
    def root_log_dir(self) -> str:
        return self._logs.root_log_dir

    def reify(self, envs: dict[int, dict[str, str]]) -> LogsDest:
        for rank, env in envs.items():
            env.update(self._round.env[rank] | env)
        destinations = self._logs.reify(envs)
        for rank in range(len(envs)):
            path = destinations.stderrs[rank]
            if path and path != os.devnull:
                self._outputs.append(LogFile(path))
            elif path or self._runs_function:  # torch cannot send a function's output to a pipe
                self._outputs.append(ErrorFile(destinations.error_files[rank]))
            else:
                destinations.stderrs[rank] = os.path.join(self._pipes.name, str(rank))
                self._outputs.append(Relay(destinations.stderrs[rank]))
        return destinations

    def watch(self, context: PContext, signals: StopSignals) -> None:
        """Follow the workers from their start, and have the sidecar stop them when torchrun would."""
        self._context = context
        close = context.close

        def stop_and_close(death_sig: signal.Signals | None = None, *args: Any, **kwargs: Any) -> None:
            with signals.held():
                self.observe()
                self._stop(death_sig or signal.SIGTERM)
                self._resume_stopped()
                close(death_sig, *args, **kwargs)  # which finds workers only if the sidecar has died
                self.observe()

        self._context.close = stop_and_close
        self.observe()

    def observe(self, final: bool = False) -> None:
        """Describe the workers to the sidecar, which decides from that whether they succeeded and who failed first."""
        if self._finished:  # the sidecar would take the description for one of the next round
            return
        self._finished = final
        self._note_exits()
        ranks = [self._describe(rank, pid) for rank, pid in sorted(self._context.pids().items())]
        if ranks != self._described:
            self._described = ranks
            self._sidecar.send(ranks=ranks)

    def close(self) -> None:
        self._finished = True
        while self._outputs:
            self._outputs.pop(0).close()
        self._pipes.cleanup()

    def _note_exits(self) -> None:
        if self._runs_function:
            codes = {rank: process.exitcode for rank, process in enumerate(self._context._pc.processes)}
        else:
            codes = {rank: handler.proc.poll() for rank, handler in self._context.subprocess_handlers.items()}
        for rank, code in codes.items():
            if code is not None and rank not in self._exits:
                self._exits[rank] = (code, time.time())
                if code:
                    self._outputs[rank].catch_up()

    def _running(self) -> list[int]:
        self._note_exits()
        return [rank for rank in self._context.pids() if rank not in self._exits]

    def _describe(self, rank: int, pid: int) -> dict[str, object]:
        tail = self._outputs[rank].tail()
        code, exited_at = self._exits.get(rank, (None, 0.0))
        return {
            "pid": pid,
            "exit_code": code,
            "exited_at": int(exited_at * 1e6),
            "stderr_at": int(tail.written_at * 1e6),
            # Only a failure or a stall is ever quoted.
            "last_lines": tail.lines if code or "MUSTER_PROGRESS_FILE" in self._round.env[rank] else "",
        }

    def _stop(self, number: int) -> None:
        """torchrun would signal a worker's DataLoader too, and would not wait for a script under a shell."""
        if self._stopped or not self._running() and not any(code for code, _ in self._exits.values()):
            return
        self._stopped = True
        stale = {rank for rank, (_, seen) in self._exits.items() if seen < time.time() - _GROUP_SECONDS}
        pids = [0 if rank in stale else pid for rank, pid in sorted(self._context.pids().items())]
        self._sidecar.stop_workers(number, pids, self.observe)

    def _resume_stopped(self) -> None:
        """A stopped worker could not act on SIGTERM, and would use up all its grace."""
        pids = self._context.pids()
        for rank in self._running():
            for kill in (os.kill, os.killpg):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    kill(pids[rank], signal.SIGCONT)
