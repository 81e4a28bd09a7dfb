"""Watch the workers that torchrun has started, and tell the sidecar how they fare."""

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

# A worker can take seconds to exit after it has printed its error, and its peers may be
# quicker. So words on stderr this soon before an exit date the failure,
_DYING_WORDS_SECONDS = 2
# and a worker that has just spoken gets this long to exit by itself.
_LINGER_SECONDS = 1.5
_POLL_SECONDS = 0.02
# For this long after a worker's exit, its process id still stands for the group that it led.
_GROUP_SECONDS = 5
# No peer's failure causes these, and peers notice them before the parent does.
_SUDDEN_DEATHS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS)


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
        self._judged = self._stopped = False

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
        """Follow the workers from their start. The verdict comes just before torchrun stops them,
        which can take long, and makes the innocent fail too."""
        self._context = context
        close = context.close

        def judge_and_close(death_sig: signal.Signals | None = None, *args: Any, **kwargs: Any) -> None:
            with signals.held():
                self._judge()
                self._stop(death_sig or signal.SIGTERM)
                self._thaw()
                close(death_sig, *args, **kwargs)  # which finds workers only if the sidecar has died
                self.observe()

        self._context.close = judge_and_close
        self.observe()

    def observe(self) -> None:
        self._note_exits()
        ranks = [
            {"pid": pid, "exited": rank in self._exits, "last_lines": self._lines_for_a_stall(rank)}
            for rank, pid in sorted(self._context.pids().items())
        ]
        if ranks != self._described:
            self._described = ranks
            self._sidecar.send(ranks=ranks)
        if any(code for code, _ in self._exits.values()):
            self._judge()

    def close(self) -> None:
        while self._outputs:
            self._outputs.pop(0).close()
        self._pipes.cleanup()

    def _lines_for_a_stall(self, rank: int) -> str:
        watched = not self._judged and "MUSTER_PROGRESS_FILE" in self._round.env[rank]
        return self._outputs[rank].tail().lines if watched else ""

    def _note_exits(self) -> None:
        if self._runs_function:
            codes = {rank: process.exitcode for rank, process in enumerate(self._context._pc.processes)}
        else:
            codes = {rank: handler.proc.poll() for rank, handler in self._context.subprocess_handlers.items()}
        for rank, code in codes.items():
            if code is not None:
                self._exits.setdefault(rank, (code, time.time()))

    def _running(self) -> list[int]:
        self._note_exits()
        return [rank for rank in self._context.pids() if rank not in self._exits]

    def _judge(self) -> None:
        if self._judged:
            return
        self._judged = True
        self._linger()
        failures = [self._describe(rank, code, seen) for rank, (code, seen) in self._exits.items() if code]
        succeeded = not failures and len(self._exits) == len(self._outputs)
        self._sidecar.send(verdict={"succeeded": succeeded, "failures": failures})

    def _linger(self) -> None:
        deadline, recently = time.monotonic() + _LINGER_SECONDS, time.time() - _DYING_WORDS_SECONDS
        dying = {rank for rank in self._running() if self._outputs[rank].tail().written_at > recently}
        # With no failure here or elsewhere, it is a signal that stops the workers, and it must not wait.
        if self._sidecar.round_ended or any(code for code, _ in self._exits.values()):
            while dying.intersection(self._running()) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)

    def _describe(self, rank: int, code: int, seen: float) -> dict[str, object]:
        self._outputs[rank].catch_up()
        tail = self._outputs[rank].tail()
        at = tail.written_at if 0 < seen - tail.written_at < _DYING_WORDS_SECONDS else seen
        if -code in _SUDDEN_DEATHS:
            at = seen - _DYING_WORDS_SECONDS
        what = f"exited with status {code}" if code > 0 else f"was killed by {_signal_name(-code)}"
        return {"local_rank": rank, "what": what, "at_unix_micros": int(at * 1e6), "last_lines": tail.lines}

    def _stop(self, number: int) -> None:
        """torchrun would signal a worker's DataLoader too, and would not wait for a script under a shell."""
        if self._stopped or not self._running() and not any(code for code, _ in self._exits.values()):
            return
        self._stopped = True
        stale = {rank for rank, (_, seen) in self._exits.items() if seen < time.time() - _GROUP_SECONDS}
        pids = [0 if rank in stale else pid for rank, pid in sorted(self._context.pids().items())]
        self._sidecar.stop_workers(number, pids)

    def _thaw(self) -> None:
        """A stopped worker could not act on SIGTERM, and would use up all its grace."""
        pids = self._context.pids()
        for rank in self._running():
            for kill in (os.kill, os.killpg):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    kill(pids[rank], signal.SIGCONT)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
