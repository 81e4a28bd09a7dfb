"""Keys kept under one lease, which a thread renews."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable

from muster_rdzv._errors import RefusedError
from muster_rdzv._store import CLEANUP_TIMEOUT, LeaseEndedError, Store, logger

# The gateway grants no shorter lease.
_SHORTEST_TTL = 2
_RETRY_PAUSE = 0.25


class Lease:
    """Keys that expire with the lease are written again under a new one, unless another client has written them.

    With ``restore_deleted``, keys that another client deleted are written again too.
    """

    def __init__(self, store: Store, ttl: float, *, restore_deleted: bool) -> None:
        if not 0 < ttl < math.inf:
            raise ValueError(f"a TTL must be a positive number of seconds, not {ttl!r}")
        self._store = store
        self._ttl = max(ttl, _SHORTEST_TTL)
        self._restore_deleted = restore_deleted
        self._stopped = threading.Event()
        self._renewer: threading.Thread | None = None
        # The lock orders the writes and guards the rest. A renewal never waits for it.
        # A signal handler may close the lease while its own thread is in a write.
        self._lock = threading.RLock()
        self._id = 0  # until a write needs one
        self._values: dict[str, str] = {}
        self._missing: set[str] = set()

    def put(self, key: str, value: str, *, exclusive: bool = False) -> bool:
        with self._lock:
            return self._put(self._store, key, value, exclusive)

    def release(self, keys: Callable[[str], bool]) -> None:
        """Stop restoring some keys, which are about to be deleted or written without this lease."""
        with self._lock:
            for key in list(filter(keys, self._values)):
                del self._values[key]
                self._missing.discard(key)

    def stop(self) -> None:
        """Let the lease run out."""
        self._stopped.set()

    def close(self, store: Store) -> None:
        """Remove the keys as after a clean exit, within the timeout of ``store``."""
        self.stop()
        with self._lock:
            revoked = self._id and store.revoke(self._id)
            for key in self._missing if revoked else self._values:
                store.forget_lost(key)

    def _put(self, store: Store, key: str, value: str, exclusive: bool) -> bool:
        while True:
            if not self._id:
                self._id = store.grant(self._ttl)
            if self._renewer is None or not self._renewer.is_alive():  # an unforeseen error may have ended it
                self._renewer = threading.Thread(target=self._keep_alive, name="muster-lease", daemon=True)
                self._renewer.start()
            try:
                written = store.put(key, value, lease=self._id, exclusive=exclusive)
            except LeaseEndedError:
                if self._stopped.is_set():  # a new lease would not be renewed
                    raise
                self._mark_expired()
                continue
            if written:
                self._values[key] = value
                self._missing.discard(key)
            return written

    def _mark_expired(self) -> None:
        logger.warning("a lease of %g s has ended; writing its keys again", self._ttl)
        self._id, self._missing = 0, set(self._values)

    def _keep_alive(self) -> None:
        # Two thirds of the TTL are left for a renewal to find a member that answers.
        store = self._store.within(min(2 * self._ttl / 3, CLEANUP_TIMEOUT))
        pause = self._ttl / 3
        while not self._stopped.wait(pause):
            try:
                if lease := self._id:
                    store.renew(lease)
                if self._lock.acquire(blocking=False):
                    try:
                        self._restore(store)
                    finally:
                        self._lock.release()
                pause = self._ttl / 3
            except (ConnectionError, RefusedError) as error:
                logger.warning("keeping a lease: %s", error)
                pause = _RETRY_PAUSE

    def _restore(self, store: Store) -> None:
        if self._stopped.is_set():
            return
        attached = store.leased_keys(self._id) if self._id else set()
        if attached is None:
            self._mark_expired()
        elif self._restore_deleted:
            self._missing = self._values.keys() - attached
        else:
            self._values = {
                key: value for key, value in self._values.items() if key in attached or key in self._missing
            }
        for key in sorted(self._missing):
            if store.get(key) is None:
                self._put(store, key, self._values[key], exclusive=True)
                store.renew(self._id)  # this is the renewing thread, and the keys may be many
            elif not self._restore_deleted:
                self._missing.discard(key)
