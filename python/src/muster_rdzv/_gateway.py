"""Requests to the members' JSON gateway, moving from one member to the next until one answers.

Each request has a connection of its own, so threads and forked children share none.
"""

from __future__ import annotations

import contextlib
import dataclasses
import http.client
import json
import os
import ssl
import time
from collections.abc import Generator, Sequence
from typing import Any
from urllib.parse import urlsplit

from muster_rdzv._errors import RefusedError
from muster_rdzv._login import Login
from muster_rdzv._tls import TLS, Contexts, HandshakeError, explain

Message = dict[str, Any]

# The gRPC codes worth a retry on another member: cancelled, unknown, deadline exceeded, internal, unavailable.
_RETRYABLE_CODES = {1, 2, 4, 13, 14}
_USE_TLS = b"this port speaks only TLS"
_STALE_TOKEN = ("user name is empty", "invalid auth token")
_LONGEST_ATTEMPT = 8.0
_RETRY_PAUSE = 0.05
_LONGEST_PAUSE = 1.0


class UnauthenticatedError(RefusedError):
    """The cluster does not know who is calling."""


@dataclasses.dataclass
class Member:
    """The address and TLS settings of one member."""

    host: str
    port: int
    tls: Contexts | None
    has_served: bool = False

    def connect(self, timeout: float) -> http.client.HTTPConnection:
        if self.tls is None:
            return http.client.HTTPConnection(self.host, self.port, timeout=timeout)
        return http.client.HTTPSConnection(self.host, self.port, timeout=timeout, context=self.tls.current())


def parse_endpoints(endpoints: str | Sequence[str] | None, tls: TLS | None = None) -> list[Member]:
    """Read endpoints as the command line does, with the same defaults."""
    if not endpoints:
        endpoints = os.environ.get("MUSTER_ENDPOINTS", "").strip() or "127.0.0.1:2379"
    text = endpoints if isinstance(endpoints, str) else ",".join(endpoints)
    if "@" in text:
        raise ValueError("a muster endpoint cannot carry a user or a password")
    tls = tls or TLS.from_environment()
    scheme = "http" if tls == TLS() else "https"
    parsed = [_parse_endpoint(endpoint, scheme) for endpoint in text.replace(",", " ").split() or [text]]
    contexts = Contexts(tls) if any(secure for _, _, secure in parsed) else None
    return [Member(host, port, contexts if secure else None) for host, port, secure in parsed]


def _parse_endpoint(endpoint: str, default_scheme: str) -> tuple[str, int, bool]:
    with contextlib.suppress(ValueError):
        url = urlsplit(endpoint if "://" in endpoint else f"{default_scheme}://{endpoint}")
        if url.scheme in ("http", "https") and url.hostname and url.port and url.path in ("", "/"):
            return url.hostname, url.port, url.scheme == "https"
    raise ValueError(f"the muster endpoint {endpoint!r} is neither host:port nor http[s]://host:port")


@dataclasses.dataclass(frozen=True)
class Gateway:
    """A cluster's members, and the timeouts for calling them. Copies share ``members`` and ``login``."""

    # The one that answered last comes first.
    members: list[Member]
    timeout: float
    # How long the first member may be silent. It doubles with each pass, in case the cluster is only slow.
    first_attempt: float = 2.0
    login: Login = dataclasses.field(default_factory=Login.from_environment)

    def call(self, path: str, request: Message) -> Message:
        """Return the answer. The request may be sent many times, and a copy may arrive late."""
        deadline = time.monotonic() + self.timeout
        try:
            return self._call(path, request, deadline)
        except UnauthenticatedError:
            self._log_in(deadline)
            return self._call(path, request, deadline)

    def _log_in(self, deadline: float) -> None:
        if not self.login.user:
            raise UnauthenticatedError(
                "authentication is on, and this process has no valid credential; "
                "set MUSTER_USER, and MUSTER_PASSWORD_FILE or MUSTER_PASSWORD"
            )
        try:
            self.login.token = self._call("auth/authenticate", self.login.request(), deadline)["token"]
        except ValueError as refusal:
            raise UnauthenticatedError(f"cannot log in as {self.login.user!r}: {refusal}") from None

    def _call(self, path: str, request: Message, deadline: float) -> Message:
        attempt, pause = self.first_attempt, _RETRY_PAUSE
        errors: dict[str, object] = {}
        while True:
            order = self.members[:]
            for i, member in enumerate(order):
                remaining = deadline - time.monotonic()
                if remaining <= 0:
                    raise ConnectionError(
                        f"no muster member served the call within {self.timeout:g} s ({_listed(errors)}); "
                        "see 'muster status'"
                    )
                try:
                    exchange = _exchange(member, path, request, self.login.token, min(attempt, remaining))
                    with contextlib.closing(exchange) as answers:
                        answer = next(answers)
                except OSError as error:
                    errors[f"{member.host}:{member.port}"] = error
                    continue
                self.members[:], member.has_served = order[i:] + order[:i], True
                return answer
            # Once the settings have worked, a refusal is more likely a bad certificate rotation, which will be fixed.
            if all(isinstance(t, HandshakeError) for t in errors.values()) and not any(m.has_served for m in order):
                raise HandshakeError(f"no muster member can be reached ({_listed(errors)})")
            time.sleep(max(min(pause, deadline - time.monotonic()), 0))
            attempt, pause = min(2 * attempt, _LONGEST_ATTEMPT), min(2 * pause, _LONGEST_PAUSE)

    def stream(self, path: str, request: Message, silence: float) -> Generator[Message, None, None]:
        """Yield the answers of the member that answered last, until it fails or is silent for that long."""
        try:
            yield from _exchange(self.members[0], path, request, self.login.token, silence)
        except OSError:
            time.sleep(_RETRY_PAUSE)  # the caller is about to try again


def _listed(errors: dict[str, object]) -> str:
    return "; ".join(f"{name}: {error}" for name, error in errors.items())


def _exchange(
    member: Member, path: str, request: Message, token: str, timeout: float
) -> Generator[Message, None, None]:
    """Yield one member's answers. Running out of them is an OSError, like anything else worth a retry."""
    with contextlib.closing(member.connect(timeout)) as connection:
        try:
            headers = {"Authorization": token} if token else {}
            connection.request("POST", f"/v3/{path}", json.dumps(request).encode(), headers)
            with connection.getresponse() as response:
                for line in response:
                    if line.startswith(_USE_TLS):
                        raise HandshakeError(line.decode().strip())
                    yield _unwrap(json.loads(line), failed=response.status != http.HTTPStatus.OK)
        except ssl.SSLError as cause:
            raise explain(cause) from cause
        except (http.client.HTTPException, json.JSONDecodeError, UnicodeDecodeError) as cause:
            raise ConnectionError(f"its answer was cut short, or is not muster's: {cause!r}") from cause
    raise ConnectionError("it hung up")


def _unwrap(answer: Message, failed: bool) -> Message:
    error = answer.get("error", answer if failed else None)
    if error is None:
        return answer.get("result", answer)
    message = str(error.get("message", error)).removeprefix("etcdserver: ")
    if error.get("code") in _RETRYABLE_CODES or message == "too many requests":
        raise ConnectionError(message)
    raise (UnauthenticatedError if message in _STALE_TOKEN else RefusedError)(message)
