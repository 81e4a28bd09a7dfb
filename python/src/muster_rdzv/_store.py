"""Keys and leases over the JSON gateway, with each write applied once."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Sequence

from muster_rdzv._errors import RefusedError
from muster_rdzv._gateway import Gateway, Message, parse_endpoints
from muster_rdzv._tls import TLS, HandshakeError

logger = logging.getLogger("muster_rdzv")

_RECEIPTS = ".muster/receipts/"
# A watch that says nothing may be on a member that is cut off, so it is opened again after this long.
_WATCH_SILENCE = 5.0
# How long cleanup waits for an unreachable cluster. After that, the keys expire with their leases.
CLEANUP_TIMEOUT = 5.0


class LeaseEndedError(RefusedError):
    """The lease has expired or was revoked."""


@dataclasses.dataclass(frozen=True)
class Entry:
    key: str
    value: str
    # The revision at which the key was created.
    created: int


def _encode(text: str) -> str:
    return base64.b64encode(text.encode("utf-8", "surrogateescape")).decode()


def _decode(data: str) -> str:
    return base64.b64decode(data).decode("utf-8", "surrogateescape")


def _entry(kv: Message) -> Entry:
    return Entry(_decode(kv["key"]), _decode(kv.get("value", "")), int(kv["create_revision"]))


def _one(key: str) -> Message:
    return {"key": _encode(key)}


def _subtree(root: str) -> list[Message]:
    """Select ``root`` and what lies below it: "0" is the character after "/"."""
    path = root.rstrip("/")
    below = {"key": _encode(path + "/"), "range_end": _encode(path + "0")}
    return [_one(root), below] if path == root else [below]


def _put(key: str, value: str, lease: int) -> Message:
    return {"request_put": {"key": _encode(key), "value": _encode(value), "lease": str(lease)}}


def _absent(key: str) -> Message:
    return {**_one(key), "target": "VERSION", "result": "EQUAL", "version": "0"}


@dataclasses.dataclass(frozen=True)
class Store:
    """A call that no member serves in time raises ConnectionError. A write may then have been applied."""

    gateway: Gateway

    @classmethod
    def connect(cls, endpoints: str | Sequence[str] | None, timeout: float, tls: TLS | None = None) -> Store:
        if not 0 < timeout < math.inf:
            raise ValueError(f"the timeout must be a positive number of seconds, not {timeout!r}")
        return cls(Gateway(parse_endpoints(endpoints, tls), timeout))

    def within(self, timeout: float) -> Store:
        """Return a view that gives up sooner, and still has time to pass over silent members."""
        timeout = min(timeout, self.gateway.timeout)
        attempt = min(self.gateway.first_attempt, timeout / 4)
        return Store(dataclasses.replace(self.gateway, timeout=timeout, first_attempt=attempt))

    def get(self, key: str) -> Entry | None:
        return self._read(key)[0]

    def _read(self, key: str) -> tuple[Entry | None, int]:
        answer = self.gateway.call("kv/range", _one(key))
        return next(map(_entry, answer.get("kvs", [])), None), int(answer["header"]["revision"])

    def subtree(self, root: str) -> list[Entry]:
        answer = self.gateway.call("kv/txn", {"success": [{"request_range": keys} for keys in _subtree(root)]})
        return [_entry(kv) for step in answer["responses"] for kv in step["response_range"].get("kvs", [])]

    def put(self, key: str, value: str, *, lease: int = 0, exclusive: bool = False) -> bool:
        """Write a key, unless the write is exclusive and the key exists."""
        return self._write([_absent(key)] if exclusive else [], [_put(key, value, lease)])

    def delete(self, key: str, *, holding: str | None = None) -> bool:
        """Delete a key if it exists, and has the value ``holding`` if that is given."""
        condition = {**_absent(key), "result": "GREATER"}
        if holding is not None:
            condition = {**_one(key), "target": "VALUE", "result": "EQUAL", "value": _encode(holding)}
        return self._write([condition], [{"request_delete_range": _one(key)}])

    def delete_subtree(self, root: str) -> None:
        self._write([], [{"request_delete_range": keys} for keys in _subtree(root)])

    def forget_lost(self, key: str) -> None:
        """Deleting a key that is missing forgets that it went with an expired lease."""
        self._write([_absent(key)], [{"request_delete_range": _one(key)}])

    def _write(self, conditions: list[Message], steps: list[Message]) -> bool:
        """Run ``steps`` if ``conditions`` hold, once, and return whether they did.

        The transaction leaves its verdict in a receipt, where a retry finds it. The receipt has a lease of its own,
        and revoking that also stops a copy that a paused member still holds from undoing later writes.
        """
        lease = self.grant(2 * self.gateway.timeout + _WATCH_SILENCE)
        receipt = f"{_RECEIPTS}{lease:x}"
        first_time = {
            "compare": conditions,
            "success": [_put(receipt, "yes", lease), *steps],
            "failure": [_put(receipt, "no", lease)],
        }
        request = {
            "compare": [_absent(receipt)],
            "success": [{"request_txn": first_time}],
            "failure": [{"request_range": _one(receipt)}],
        }
        try:
            step = self.gateway.call("kv/txn", request)["responses"][0]
        except RefusedError as refusal:
            if "lease not found" in str(refusal):
                raise LeaseEndedError(str(refusal)) from None
            raise
        finally:
            with contextlib.suppress(ConnectionError):
                self.within(CLEANUP_TIMEOUT).revoke(lease)
        if "response_txn" in step:
            return bool(step["response_txn"].get("succeeded"))
        return _entry(step["response_range"]["kvs"][0]).value == "yes"

    def grant(self, ttl: float) -> int:
        """Let the cluster choose the id, or a late copy of this request could bring a revoked lease back."""
        return int(self.gateway.call("lease/grant", {"TTL": str(math.ceil(ttl))})["ID"])

    def renew(self, lease: int) -> None:
        """Do nothing to a lease that has ended."""
        self.gateway.call("lease/keepalive", {"ID": str(lease)})

    def leased_keys(self, lease: int) -> set[str] | None:
        """Return None if the lease has ended."""
        answer = self.gateway.call("lease/timetolive", {"ID": str(lease), "keys": True})
        return None if int(answer.get("TTL", 0)) < 0 else set(map(_decode, answer.get("keys", [])))

    def revoke(self, lease: int) -> bool:
        """Return False if the lease may have ended before."""
        try:
            self.gateway.call("lease/revoke", {"ID": str(lease)})
        except RefusedError:
            return False
        return True

    def wait(self, key: str, timeout: float | None) -> Entry:
        """Return the key once it has been seen to exist, however briefly. An outage only uses up the time."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        since = None
        while True:
            outage = None
            try:
                # Even a wait of no time looks once.
                entry, revision = self.within(max(deadline - time.monotonic(), _WATCH_SILENCE))._read(key)
            except HandshakeError:
                raise  # these settings have never worked, so this is no outage
            except ConnectionError as error:
                logger.warning("waiting for %r: %s", key, error)
                outage = error
            else:
                if entry is None:
                    entry, since = self._next_put(key, since or revision, deadline)
                if entry is not None:
                    return entry
            if time.monotonic() >= deadline:
                raise TimeoutError(f"the key {key!r} did not appear within {timeout:g} s") from outage

    def _next_put(self, key: str, since: int, deadline: float) -> tuple[Entry | None, int | None]:
        """Also return where to go on from, which is None if history no longer has it."""
        silence = min(deadline - time.monotonic(), _WATCH_SILENCE)
        answer = self._watch(key, since, "NODELETE", silence) if silence > 0 else {}
        if answer.get("events"):
            return _entry(answer["events"][0]["kv"]), since
        return None, None if answer.get("canceled") else since

    def wait_gone(self, entry: Entry) -> None:
        """Return once the key has been deleted, even if it has been written again since."""
        while True:
            try:
                current, revision = self._read(entry.key)
            except ConnectionError as error:
                logger.warning("watching %r: %s", entry.key, error)
                continue
            if current is None or current.created != entry.created:
                return
            self._watch(entry.key, revision, "NOPUT", _WATCH_SILENCE)

    def _watch(self, key: str, since: int, ignoring: str, silence: float) -> Message:
        """Return the first answer that has events or a cancellation, or an empty one."""
        request = {"create_request": {**_one(key), "start_revision": str(since + 1), "filters": [ignoring]}}
        with contextlib.closing(self.gateway.stream("watch", request, silence)) as answers:
            return next((answer for answer in answers if answer.get("events") or answer.get("canceled")), {})
