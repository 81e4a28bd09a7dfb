"""A name-record repository for AReaL, with the same methods as AReaL's own.

``MUSTER_AREAL=1`` makes AReaL use it. It needs only the standard library, and imports nothing of AReaL.
"""

from __future__ import annotations

import atexit
import os
import posixpath
import threading
import uuid
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

from muster_rdzv._errors import RefusedError
from muster_rdzv._lease import Lease
from muster_rdzv._store import CLEANUP_TIMEOUT, Store, logger
from muster_rdzv._tls import TLS

__all__ = ["MusterNameRecordRepository", "NameEntryExistsError", "NameEntryNotFoundError"]


class NameEntryExistsError(Exception):
    """An add without ``replace`` found that the record exists."""


class NameEntryNotFoundError(Exception):
    """There is no such record."""


class MusterNameRecordRepository:
    """Records in a muster cluster. It is safe in threads, and a forked child leaves its parent's records alone.

    ``endpoints`` defaults to ``MUSTER_ENDPOINTS``. A call moves between them, and raises ConnectionError if none
    serves it within ``timeout`` seconds. ``default_ttl`` is the ``keepalive_ttl`` of records that are to be deleted
    on exit, so that they also go after a crash. ``tls`` defaults to ``TLS.from_environment()``.
    """

    _exists_error: type[Exception] = NameEntryExistsError
    _not_found_error: type[Exception] = NameEntryNotFoundError

    def __init__(
        self,
        endpoints: str | Sequence[str] | None = None,
        *,
        timeout: float = 60,
        default_ttl: float | None = None,
        tls: TLS | None = None,
    ) -> None:
        self._store = Store.connect(endpoints, timeout, tls)
        self._default_ttl = default_ttl
        self._init_process_state()
        os.register_at_fork(after_in_child=self._init_process_state)
        atexit.register(self._reset_at_exit)

    def _init_process_state(self) -> None:
        # It orders this repository's writes, and guards the two tables.
        self._lock = threading.RLock()
        self._leases: dict[float, Lease] = {}
        self._delete_on_exit: dict[str, str] = {}

    def add(
        self,
        name: str,
        value: object,
        delete_on_exit: bool = True,
        keepalive_ttl: float | None = None,
        replace: bool = False,
    ) -> None:
        """Create a record. Of racing calls without ``replace``, one wins and the rest raise NameEntryExistsError.

        With ``keepalive_ttl`` it lasts as long as this repository, and at most that many seconds longer.
        """
        name, text = _normalise(name), str(value)
        if keepalive_ttl is None and delete_on_exit:
            keepalive_ttl = self._default_ttl
        with self._lock:
            lease = None
            if keepalive_ttl is not None and keepalive_ttl > 0:
                if keepalive_ttl not in self._leases:
                    self._leases[keepalive_ttl] = Lease(self._store, keepalive_ttl, restore_deleted=False)
                lease = self._leases[keepalive_ttl]
            if not (lease or self._store).put(name, text, exclusive=not replace):
                raise self._exists_error(f"the record {name!r} exists; pass replace=True to overwrite it")
            self._release(lambda key: key == name, except_in=lease)
            if delete_on_exit and lease is None:
                self._delete_on_exit[name] = text

    def add_subentry(self, name: str, value: object, **options: Any) -> str:
        """Add a record below ``name``, with a random last segment, and return its name."""
        sub_name = posixpath.join(_normalise(name), str(uuid.uuid4())[:8])
        self.add(sub_name, value, **options)
        return sub_name

    def get(self, name: str) -> str:
        """Return a record's value, or raise NameEntryNotFoundError."""
        entry = self._store.get(_normalise(name))
        if entry is None:
            raise self._not_found_error(f"there is no record {name!r}")
        return entry.value

    def get_subtree(self, name_root: str) -> list[str]:
        """Return the sorted values at and below a path. ``trial1`` never covers ``trial10``."""
        return sorted(entry.value for entry in self._store.subtree(_normalise(name_root)))

    def find_subtree(self, name_root: str) -> list[str]:
        """Return the sorted names at and below a path."""
        return sorted(entry.key for entry in self._store.subtree(_normalise(name_root)))

    def delete(self, name: str) -> None:
        """Delete a record, or raise NameEntryNotFoundError."""
        name = _normalise(name)
        with self._lock:
            self._release(lambda key: key == name)
            if not self._store.delete(name):
                raise self._not_found_error(f"there is no record {name!r} to delete")

    def clear_subtree(self, name_root: str) -> None:
        """Delete the records at and below a path, all at once."""
        root = _normalise(name_root)
        with self._lock:
            self._release(lambda key: f"{key}/".startswith(root.rstrip("/") + "/"))
            self._store.delete_subtree(root)

    def wait(self, name: str, timeout: float | None = None, poll_frequency: float = 1) -> str:
        """Return a record's value as soon as it exists, or raise TimeoutError. ``poll_frequency`` is unused."""
        return self._store.wait(_normalise(name), timeout).value

    def watch_names(
        self,
        names: str | Sequence[str],
        call_back: Callable[[], object],
        poll_frequency: float = 15,
        wait_timeout: float | None = 300,
    ) -> None:
        """Wait until the records exist, and return. A thread then calls back, once, when each has been deleted."""
        listed = [names] if isinstance(names, str) else names
        entries = [self._store.wait(_normalise(name), wait_timeout) for name in listed]

        def watch() -> None:
            for entry in entries:
                self._store.wait_gone(entry)
            call_back()

        if entries:
            threading.Thread(target=watch, name="muster-watch", daemon=True).start()

    def reset(self) -> None:
        """Delete the records added with ``delete_on_exit`` or a TTL, but not those that another client has replaced."""
        with self._lock:
            self._reset(self._store)

    def _reset(self, store: Store) -> None:
        for name, value in list(self._delete_on_exit.items()):
            store.delete(name, holding=value)
            del self._delete_on_exit[name]
        while self._leases:
            self._leases.popitem()[1].close(store)

    def _reset_at_exit(self) -> None:
        try:
            self._reset(self._store.within(CLEANUP_TIMEOUT))  # without the lock, which a daemon thread may be holding
        except (ConnectionError, RefusedError) as error:
            logger.warning("could not delete this process's records: %s", error)

    def _release(self, keys: Callable[[str], bool], except_in: Lease | None = None) -> None:
        for key in list(filter(keys, self._delete_on_exit)):
            del self._delete_on_exit[key]
        for lease in self._leases.values():
            if lease is not except_in:
                lease.release(keys)


def _normalise(name: str) -> str:
    if not name:
        raise ValueError(f"a record's name cannot be {name!r}")
    return posixpath.normpath(name)


def _patch(name_resolve: ModuleType) -> None:
    """Make ``areal.utils.name_resolve`` use muster, whatever type it is configured with.

    The members are those of ``MUSTER_ENDPOINTS``, or else the configuration's ``etcd3_addr``, which may be a list.
    """
    module: Any = name_resolve
    default_ttl = _default_ttl()

    class Repository(MusterNameRecordRepository):
        _exists_error = module.NameEntryExistsError
        _not_found_error = module.NameEntryNotFoundError

    def make_repository(config: Any) -> MusterNameRecordRepository:
        return Repository(os.environ.get("MUSTER_ENDPOINTS") or config.etcd3_addr, default_ttl=default_ttl)

    module.make_repository = make_repository
    if os.environ.get("MUSTER_ENDPOINTS"):
        # For the children of a process pool, which never call reconfigure().
        module.reconfigure(SimpleNamespace())


def _default_ttl() -> float | None:
    text = os.environ.get("MUSTER_AREAL_TTL", "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"MUSTER_AREAL_TTL is {text!r}, but must be a whole number of seconds")
    return int(text) if text else None
