"""The ``muster sidecar`` process. internal/launch/sidecar.go defines its messages."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import subprocess
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, cast

_PROTOCOL = 2
# How long the process may take to exit once it has sent its result.
_EXIT_SECONDS = 20
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Round:
    """This node's place in a round. env has an entry for each local rank."""

    node_rank: int
    nodes: int
    first_rank: int
    world_size: int
    store_host: str
    store_port: int
    restarts: int
    max_restarts: int
    env: list[dict[str, str]]


@dataclass(frozen=True)
class Result:
    """How the job ended for this node. The status is that of ``muster run``."""

    status: int
    message: str


class Sidecar:
    """A node of a run. The process leaves it and ends when its stdin does."""

    def __init__(self, binary: str, flags: list[str]) -> None:
        # In a session of its own, it is left to clean up after a kill of torchrun's whole group.
        self._process = subprocess.Popen(
            [binary, "sidecar", f"--protocol={_PROTOCOL}", *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
            start_new_session=True,
        )
        self._binary = binary
        self._requests = cast("IO[str]", self._process.stdin)
        self._answers: queue.SimpleQueue[Round | Result] = queue.SimpleQueue()
        self._ended = threading.Event()
        self._stopped = threading.Event()
        self._finished = threading.Event()
        self._in_round = False
        threading.Thread(target=self._listen, name="muster sidecar", daemon=True).start()

    @property
    def round_ended(self) -> bool:
        """Whether the latest round is over, so that its workers must stop."""
        return self._ended.is_set()

    def send(self, **request: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # its death comes as a Result
            self._requests.write(json.dumps(request) + "\n")
            self._requests.flush()

    def tell_signal(self, number: int) -> None:
        """This is for a signal handler, which may have interrupted a send."""
        with contextlib.suppress(OSError, ValueError):  # it has gone, or has been closed
            os.write(self._requests.fileno(), json.dumps({"signal": number}).encode() + b"\n")

    def stop_workers(self, number: int, pids: list[int], observe: Callable[[], None]) -> None:
        """Return once nothing is left of the workers, or the sidecar has gone. Call observe meanwhile."""
        self._stopped.clear()
        if self._in_round and not self._finished.is_set():
            self.send(stop={"signal": number, "pids": pids})
            while not self._stopped.wait(_POLL_SECONDS):
                observe()

    def next(self) -> Round | Result:
        """Wait for what follows. The last round's workers must be gone."""
        if self._in_round:
            self._in_round = False
            self.send(next=True)
        answer = self._answers.get()
        self._in_round = isinstance(answer, Round)
        return answer

    def close(self) -> None:
        """Leave the run. The sidecar may first serve the store while other nodes' workers save their work."""
        if not self._finished.is_set():
            self.send(leave=True)  # stdin stays open, so that a second Ctrl-C can still end the wait
            self._finished.wait()
        with contextlib.suppress(BrokenPipeError):
            self._requests.close()
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _listen(self) -> None:
        try:
            result = self._relay_rounds()
        except (ValueError, TypeError, AttributeError) as error:
            result = Result(2, f"{self._binary} does not answer as muster would: {error}")
        self._finished.set()
        self._ended.set()
        self._stopped.set()
        self._answers.put(result)

    def _relay_rounds(self) -> Result:
        with cast("IO[str]", self._process.stdout) as events:
            for event in map(json.loads, events):
                if result := event.get("result"):
                    return Result(**result)
                if event.get("ended"):
                    self._ended.set()
                elif event.get("stopped"):
                    self._stopped.set()
                else:
                    self._ended.clear()
                    self._answers.put(Round(**event.get("round")))
        status = self._process.wait()
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return Result(3, f"{self._binary} {how} before the job had a result; anything that it said is above")
