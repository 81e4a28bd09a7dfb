"""This process's credentials, from the variables that the command line reads."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path


@dataclasses.dataclass
class Login:
    """A user with a password or a password file, or only a token. It shows no secret when printed."""

    user: str = ""
    password: str = dataclasses.field(default="", repr=False)
    password_file: str = ""
    token: str = dataclasses.field(default="", repr=False)

    @classmethod
    def from_environment(cls) -> Login:
        user, file, token = (
            os.environ.get(f"MUSTER_{name}", "").strip() for name in ("USER", "PASSWORD_FILE", "TOKEN")
        )
        password = os.environ.get("MUSTER_PASSWORD", "").rstrip("\r\n")
        if not user:
            if not (token.isascii() and token.isprintable()):
                raise ValueError("MUSTER_TOKEN does not hold a token")
            return cls(token=token)
        if not file and not password:
            raise ValueError("MUSTER_USER needs a password, in MUSTER_PASSWORD_FILE or MUSTER_PASSWORD")
        # With no token at all, a client certificate would decide who the user is.
        return cls(user, password, file and os.path.abspath(file), token="-")

    def request(self) -> dict[str, str]:
        """Return what etcd's Authenticate takes. The file is read each time, so that it can be replaced."""
        password = self.password
        if self.password_file:
            try:
                password = Path(self.password_file).read_text(encoding="utf-8-sig").rstrip("\r\n")
            except (OSError, UnicodeError) as error:
                why = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
                raise ValueError(f"cannot read the password in {self.password_file}: {why}") from None
        return {"name": self.user, "password": password}
