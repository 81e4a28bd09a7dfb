"""Follow a worker's stderr, for the last lines that a failure report quotes."""

from __future__ import annotations

import contextlib
import json
import os
import select
import threading
import time
from typing import NamedTuple

_TAIL_BYTES = 4096
_TAIL_LINES = 20
_PIPE_BYTES = 65536
# How long a blocked terminal may hold up a report.
_CATCH_UP_SECONDS = 0.2


class Tail(NamedTuple):
    lines: str = ""
    written_at: float = 0

    @staticmethod
    def of(data: bytes, written_at: float) -> Tail:
        lines = [line.decode(errors="replace") for line in data.splitlines() if line]
        return Tail("\n".join(lines[-_TAIL_LINES:]), written_at if data else 0)


class LogFile:
    """Output that torchrun sends to a file."""

    def __init__(self, path: str) -> None:
        self.path = path

    def catch_up(self) -> None:
        pass

    def tail(self) -> Tail:
        try:
            with open(self.path, "rb") as log:
                status = os.fstat(log.fileno())
                log.seek(max(status.st_size - _TAIL_BYTES, 0))
                return Tail.of(log.read(_TAIL_BYTES), status.st_mtime)
        except OSError:
            return Tail()

    def close(self) -> None:
        pass


class ErrorFile(LogFile):
    """The exception that torch records, for a worker whose output cannot be followed."""

    def tail(self) -> Tail:
        try:
            with open(self.path, "rb") as record:
                trace = json.load(record)["message"]["extraInfo"]["py_callstack"]
                return Tail.of(trace.encode(errors="replace")[-_TAIL_BYTES:], os.fstat(record.fileno()).st_mtime)
        except (OSError, ValueError, LookupError, TypeError):
            return Tail()


class Relay:
    """Output that is meant for the console. It goes there unchanged, through a named pipe."""

    def __init__(self, path: str, console: int = 2) -> None:
        self.path = path
        os.mkfifo(path, 0o600)
        self._pipe: int | None = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._holder = os.open(path, os.O_WRONLY)  # or the pipe would end before the worker opens it
        self._console = console
        self._reading = threading.Lock()
        self._latest = (b"", 0.0)
        threading.Thread(target=self._pump, args=(self._pipe,), name="muster stderr", daemon=True).start()

    def tail(self) -> Tail:
        return Tail.of(*self._latest)

    def close(self) -> None:
        """Pass on what has been written. Whatever the worker left running can go on writing."""
        os.close(self._holder)
        self._pass_on()

    def catch_up(self) -> None:
        """Give the pump a moment to empty the pipe. Doing it here could block on the console."""
        deadline = time.monotonic() + _CATCH_UP_SECONDS
        while time.monotonic() < deadline:
            if self._reading.acquire(blocking=False):
                try:
                    if self._pipe is None or not select.select([self._pipe], [], [], 0)[0]:
                        return
                finally:
                    self._reading.release()
            time.sleep(0.005)

    def _pump(self, pipe: int) -> None:
        while select.select([pipe], [], []) and self._pass_on():
            pass
        with self._reading:
            os.close(pipe)
            self._pipe = None

    def _pass_on(self) -> bool:
        """Empty the pipe, and return whether more may come."""
        with self._reading:
            try:
                data = b"" if self._pipe is None else os.read(self._pipe, _PIPE_BYTES)
            except BlockingIOError:
                return True
            if not data:
                return False
            self._latest = ((self._latest[0] + data)[-_TAIL_BYTES:], time.time())
            with contextlib.suppress(OSError):  # a closed terminal must not stop the job
                while data:
                    data = data[os.write(self._console, data) :]
            return True
