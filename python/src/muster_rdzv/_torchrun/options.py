"""Turn torchrun's options into the flags of ``muster run``, which the sidecar shares."""

from __future__ import annotations

import os
import re
import socket
import sys
from collections.abc import Mapping

_DURATIONS = {"cluster_timeout", "join_timeout", "last_call", "node_ttl", "progress_timeout"}
_OTHERS = {"health_check", "log_level", "max_restarts", "node_multiple", "node_name", "node_rank", "prefix", "store"}
_OTHERS |= {"cacert", "cert", "key", "insecure_skip_tls_verify", "user", "password_file"}
_C10D_NAMES = {"last_call_timeout": "last_call"}
# What torchrun's etcd back ends call the files for TLS.
_ETCD_NAMES = {"ca_cert": "cacert", "ssl_cert": "cert", "ssl_cert_key": "key"}
# These tune what muster replaces. torchrun itself always adds "timeout".
_C10D_ONLY = {
    "close_timeout",
    "heartbeat_timeout",
    "is_host",
    "keep_alive_interval",
    "keep_alive_max_attempt",
    "read_timeout",
    "store_type",
    "timeout",
    "use_libuv",
}
_DEFAULT_PORT = 2379
_DEFAULT_GRACE = 30


def conf_flags(conf: Mapping[str, object]) -> list[str]:
    """Translate --rdzv-conf. As elsewhere in torchrun, a bare number is in seconds."""
    flags = []
    for key, setting in conf.items():
        name, value = key.replace("-", "_"), str(setting)
        name = (_C10D_NAMES | _ETCD_NAMES).get(name, name)
        if name in _C10D_ONLY:
            continue
        if name not in _DURATIONS | _OTHERS:
            known = ", ".join(sorted(_DURATIONS | _OTHERS))
            raise ValueError(f"--rdzv-conf has {key!r}, which the muster back end does not know. It takes: {known}.")
        if name in _DURATIONS and re.fullmatch(r"-?[\d.]+", value):
            value += "s"
        flags.append(f"--{name.replace('_', '-')}={value}")
    return flags


def endpoint_flags(endpoints: str) -> list[str]:
    """Translate --rdzv-endpoint, in which a port is optional."""
    named = endpoints.replace(",", " ").split()
    return [f"--endpoints={e}" if re.search(r":\d+/?$", e) else f"--endpoints={e}:{_DEFAULT_PORT}" for e in named]


def address_flags(local_addr: str | None) -> list[str]:
    """Translate --local-addr. A name is looked up here, since other nodes may not know it."""
    if not local_addr:
        return []
    try:
        found = socket.getaddrinfo(local_addr.strip("[]"), None, type=socket.SOCK_STREAM)
    except OSError as error:
        raise ValueError(f"--local-addr {local_addr!r} has no address: {error}") from None
    return [f"--advertise-addr={found[0][4][0]}"]


def size_flags(least: int, most: int) -> list[str]:
    """Translate --nnodes, unless it is a 1 that nobody typed, which the sidecar checks against the environment."""
    return [] if most == 1 and _is_torchrun() and not _typed("nnodes") else [f"--nnodes={least}:{most}"]


def restart_flags(max_restarts: int) -> list[str]:
    """Translate --max-restarts, unless it is torchrun's default, with which no job would survive the loss of a node."""
    left_out = _is_torchrun() and not _given("max-restarts")
    return [] if max_restarts == 0 and left_out else [f"--max-restarts={max_restarts}"]


def grace_flags(seconds: int | None) -> list[str]:
    """Translate --shutdown-timeout, unless it is torchrun's default, which would undercut a scheduler's."""
    given = _given("shutdown-timeout") or "TORCH_ELASTIC_SHUTDOWN_TIMEOUT" in os.environ
    return [] if seconds is None or seconds == _DEFAULT_GRACE and not given else [f"--shutdown-grace={seconds}s"]


def _typed(option: str) -> bool:
    return any(re.match(f"--{option.replace('-', '[-_]')}(=|$)", arg) for arg in sys.argv)


def _given(option: str) -> bool:
    return f"PET_{option.replace('-', '_').upper()}" in os.environ or _typed(option)


def _is_torchrun() -> bool:
    """Only on torchrun's command line can an option be left out: a caller of elastic_launch gives every setting."""
    return os.path.basename(sys.argv[0]) in ("torchrun", "run.py", "launch.py")
