"""Keep a repeated signal from cutting the workers' grace period short."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from types import FrameType

from torch.distributed.elastic.multiprocessing import api


class StopSignals:
    """torchrun's handler raises at every signal, even out of the wait for workers that are saving their work.

    This one lets only the first through, and not while workers start or stop. The sidecar is told of every signal.
    """

    def __init__(self, tell: Callable[[int], None]) -> None:
        self._tell = tell
        self._stock = api._terminate_process_handler
        self._pid = os.getpid()
        self._first: int | None = None
        self._holding = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Have torchrun install this handler in place of its own, which it does whenever it starts workers."""
        api._terminate_process_handler = self._receive
        try:
            yield
        finally:
            api._terminate_process_handler = self._stock

    def restore(self) -> None:
        for number in signal.valid_signals():
            if signal.getsignal(number) == self._receive:
                signal.signal(number, self._stock)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Delay the first signal until the block has ended."""
        earlier, self._holding = self._first, True
        try:
            yield
        finally:
            self._holding = False
        if earlier is None and self._first is not None:
            self._stock(self._first, None)

    def _receive(self, signum: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a forked worker has inherited it
            self._stock(signum, frame)
        is_first = self._first is None
        if is_first:
            self._first = signum
        self._tell(signum)
        if is_first and not self._holding:
            self._stock(signum, frame)
