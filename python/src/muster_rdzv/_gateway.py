"""Requests to the members' JSON gateway, moving from one member to the next until one answers.

Each request has a connection of its own, so threads and forked children share none.
"""

from __future__ import annotations

import contextlib
import dataclasses
import http.client
import json
import os
import time
from collections.abc import Generator, Sequence
from typing import Any
from urllib.parse import urlsplit

Message = dict[str, Any]

# The gRPC codes after which another member may do better: cancelled, unknown, deadline exceeded, internal, unavailable.
_PASSING_CODES = {1, 2, 4, 13, 14}
_LONGEST_ATTEMPT = 8.0
_RETRY_PAUSE = 0.05
_LONGEST_PAUSE = 1.0


class RefusedError(ValueError):
    """The cluster has answered that it will not do this."""


def parse_endpoints(endpoints: str | Sequence[str] | None) -> list[tuple[str, int]]:
    """Read endpoints as the command line does, with the same default."""
    if not endpoints:
        endpoints = os.environ.get("MUSTER_ENDPOINTS", "").strip() or "127.0.0.1:2379"
    text = endpoints if isinstance(endpoints, str) else ",".join(endpoints)
    return [_parse_endpoint(endpoint) for endpoint in text.replace(",", " ").split() or [text]]


def _parse_endpoint(endpoint: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        url = urlsplit(endpoint if "://" in endpoint else f"http://{endpoint}")
        if url.scheme == "http" and url.hostname and url.port and url.path in ("", "/"):
            return url.hostname, url.port
    raise ValueError(f"the muster endpoint {endpoint!r} is neither host:port nor http://host:port")


@dataclasses.dataclass(frozen=True)
class Gateway:
    """A cluster, and how patient to be with it. Copies share ``members``."""

    # The one that answered last comes first.
    members: list[tuple[str, int]]
    timeout: float
    # How long the first member may be silent. It doubles each time round, for a cluster that is only slow.
    first_attempt: float = 2.0

    def call(self, path: str, request: Message) -> Message:
        """Return the answer. The request may be sent many times, and a copy may arrive late."""
        deadline = time.monotonic() + self.timeout
        attempt, pause = self.first_attempt, _RETRY_PAUSE
        troubles: dict[str, object] = {}
        while True:
            order = self.members[:]
            for i, member in enumerate(order):
                remaining = deadline - time.monotonic()
                if remaining <= 0:
                    reasons = "; ".join(f"{name}: {trouble}" for name, trouble in troubles.items())
                    raise ConnectionError(
                        f"no muster member served the call within {self.timeout:g} s ({reasons}); see 'muster status'"
                    )
                try:
                    with contextlib.closing(_exchange(member, path, request, min(attempt, remaining))) as answers:
                        answer = next(answers)
                except OSError as trouble:
                    troubles["{}:{}".format(*member)] = trouble
                    continue
                self.members[:] = order[i:] + order[:i]
                return answer
            time.sleep(max(min(pause, deadline - time.monotonic()), 0))
            attempt, pause = min(2 * attempt, _LONGEST_ATTEMPT), min(2 * pause, _LONGEST_PAUSE)

    def stream(self, path: str, request: Message, silence: float) -> Generator[Message, None, None]:
        """Yield the answers of the member that answered last, until it fails or is silent for that long."""
        try:
            yield from _exchange(self.members[0], path, request, silence)
        except OSError:
            time.sleep(_RETRY_PAUSE)  # the caller is about to try again


def _exchange(member: tuple[str, int], path: str, request: Message, timeout: float) -> Generator[Message, None, None]:
    """Yield one member's answers. Running out of them is an OSError, like anything else worth a retry."""
    with contextlib.closing(http.client.HTTPConnection(*member, timeout=timeout)) as connection:
        try:
            connection.request("POST", f"/v3/{path}", json.dumps(request).encode())
            with connection.getresponse() as response:
                for line in response:
                    yield _unwrap(json.loads(line), failed=response.status != http.HTTPStatus.OK)
        except (http.client.HTTPException, json.JSONDecodeError, UnicodeDecodeError) as cause:
            raise ConnectionError(f"its answer was cut short, or is not muster's: {cause!r}") from cause
    raise ConnectionError("it hung up")


def _unwrap(answer: Message, failed: bool) -> Message:
    error = answer.get("error", answer if failed else None)
    if error is None:
        return answer.get("result", answer)
    message = str(error.get("message", error)).removeprefix("etcdserver: ")
    if error.get("code") in _PASSING_CODES or message == "too many requests":
        raise ConnectionError(message)
    raise RefusedError(message)
