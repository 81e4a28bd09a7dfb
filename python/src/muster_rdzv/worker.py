"""A worker's changing status, kept where ``muster trial show`` finds it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from types import TracebackType

from muster_rdzv._errors import RefusedError
from muster_rdzv._lease import Lease
from muster_rdzv._store import CLEANUP_TIMEOUT, LeaseEndedError, Store, logger
from muster_rdzv._tls import TLS

__all__ = ["Worker"]


class Worker:
    """Keeps a worker's status and address under one lease, from READY until it is closed.

    ::

        with Worker("alice/ppo/trial1", "trainer/0", address="10.0.0.7:9000") as worker:
            worker.set_status("RUNNING")

    The block leaves the status COMPLETED, INTERRUPTED or ERROR behind. A process that ends without closing its
    Worker is shown as LOST, ``ttl`` seconds later. Keys that go missing while it lives are written again.

    ``endpoints`` defaults to ``MUSTER_ENDPOINTS``. A call that no member serves within ``timeout`` seconds raises
    ConnectionError. ``tls`` defaults to ``TLS.from_environment()``.
    """

    def __init__(
        self,
        trial: str,
        name: str,
        *,
        address: str | None = None,
        ttl: float = 30,
        endpoints: str | Sequence[str] | None = None,
        timeout: float = 60,
        tls: TLS | None = None,
    ) -> None:
        trial = trial.removesuffix("/")
        if trial.count("/") < 2 or "" in trial.split("/"):
            raise ValueError(f"{trial!r} is not a trial's name, which is USER/EXPERIMENT/TRIAL")
        if not name:
            raise ValueError("the worker's name is empty")
        self._store = Store.connect(endpoints, timeout, tls)
        self._lease = Lease(self._store, ttl, restore_deleted=True)
        self._status_key = f"{trial}/status/{name}"
        # None once closed. A forked child has a copy of this object, but is not the worker.
        self._pid: int | None = os.getpid()
        try:
            if address is not None:
                self._lease.put(f"{trial}/workers/{name}", address)
            self.set_status("READY")
        except BaseException:
            self._lease.stop()
            raise

    def set_status(self, status: str) -> None:
        """Report any text. AReaL's own are READY, RUNNING and PAUSED."""
        if self._pid != os.getpid():
            raise RuntimeError("this Worker is closed, or belongs to the process that this one was forked from")
        with contextlib.suppress(LeaseEndedError):  # closed meanwhile, and the final status must stay
            self._lease.put(self._status_key, status)

    def close(self, status: str = "COMPLETED") -> None:
        """Leave a last status without a lease, and remove the address. Closing again does nothing."""
        self._close(self._store, status)

    def _close(self, store: Store, status: str) -> None:
        if self._pid != os.getpid():
            return
        self._pid = None
        try:
            self._lease.release(lambda key: key == self._status_key)
            store.put(self._status_key, status)
            self._lease.close(store)
        finally:
            self._lease.stop()

    def __enter__(self) -> Worker:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            status = "COMPLETED"
        else:
            status = "INTERRUPTED" if isinstance(error, KeyboardInterrupt) else "ERROR"
        try:
            self._close(self._store.within(CLEANUP_TIMEOUT), status)
        except (ConnectionError, RefusedError) as failure:  # raising would fail finished work, or hide its error
            logger.warning("could not report the status %s: %s", status, failure)
