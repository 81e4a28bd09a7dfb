"""TLS towards the members, from files that may be replaced at any time."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import ssl
from typing import NoReturn

# OpenSSL's names for the errors that are not worth a retry.
_REFUSALS = {
    "WRONG_VERSION_NUMBER": "the port does not speak TLS; use http://",
    "RECORD_LAYER_FAILURE": "the port does not speak TLS; use http://",
    "CERTIFICATE_REQUIRED": "the server requires a client certificate, and none was given",
    "UNKNOWN_CA": "the server does not trust the CA that signed this client's certificate",
    "CERTIFICATE_EXPIRED": "the server says that this client's certificate has expired or is not yet valid",
    "BAD_CERTIFICATE": "the server refuses this client's certificate; the server's log says why",
}


class HandshakeError(ConnectionError):
    """The two ends do not agree on TLS, or do not trust each other."""


@dataclasses.dataclass(frozen=True)
class TLS:
    """A client's CA and certificate. The fields are the command line's flags, and name PEM files.

    An ``https://`` endpoint uses TLS and an ``http://`` one does not. A bare host:port does if any field is set.
    """

    cacert: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None
    insecure_skip_tls_verify: bool = False

    def __post_init__(self) -> None:
        if bool(self.cert) != bool(self.key):
            raise ValueError("a certificate and its key, or MUSTER_CERT and MUSTER_KEY, must be given together")
        if any("-----BEGIN" in str(file) for file in (self.cacert, self.cert, self.key)):
            raise ValueError("PEM text was given in place of a file's path")

    @classmethod
    def from_environment(cls) -> TLS:
        """Read the variables that the command line reads, and that ``muster run`` sets."""

        def variable(name: str) -> str | None:
            return os.environ.get(f"MUSTER_{name}", "").strip() or None

        skip = (variable("INSECURE_SKIP_TLS_VERIFY") or "").lower() in ("1", "t", "true")
        return cls(variable("CACERT"), variable("CERT"), variable("KEY"), skip)


class Contexts:
    """The context for each new connection. If the files cannot be loaded, the last good one is used."""

    def __init__(self, tls: TLS) -> None:
        # The process may change its directory.
        self._files = [os.path.abspath(file) if file else None for file in (tls.cacert, tls.cert, tls.key)]
        self._verify = not tls.insecure_skip_tls_verify
        try:
            self._loaded = self._versions(), self._load()
        except OSError as cause:
            raise ValueError(f"cannot load {', '.join(filter(None, self._files))} for TLS: {cause}") from None

    def current(self) -> ssl.SSLContext:
        # One assignment and no lock, which a forked child could inherit held.
        with contextlib.suppress(OSError):
            if (versions := self._versions()) != self._loaded[0]:
                self._loaded = versions, self._load()
        return self._loaded[1]

    def _versions(self) -> list[tuple[int, int, int]]:
        return [(s.st_ino, s.st_ctime_ns, s.st_size) for s in map(os.stat, filter(None, self._files))]

    def _load(self) -> ssl.SSLContext:
        cacert, cert, key = self._files
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # as in Go, any CA of the file is a root
        if not self._verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        elif cacert:
            context.load_verify_locations(cacert)
        else:
            context.load_default_certs()
        if cert:
            context.load_cert_chain(cert, key, _refuse_to_prompt)
        return context


def _refuse_to_prompt() -> NoReturn:
    raise OSError("the key is encrypted; decrypt it with 'openssl pkey'")


def explain(error: ssl.SSLError) -> OSError:
    """Return a HandshakeError if that is what the error is."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return HandshakeError(f"the server's certificate is not trusted: {error.verify_message}")
    reason = getattr(error, "reason", None) or ""
    return next(
        (HandshakeError(text) for name, text in _REFUSALS.items() if reason.endswith(name)), ConnectionError(error)
    )
