"""Find the muster program."""

import os
import shutil


class BinaryNotFoundError(FileNotFoundError):
    """The muster program is not installed, or not where MUSTER_BINARY says."""


def find_binary() -> str:
    """Return the absolute path of the program in MUSTER_BINARY, or else of ``muster`` on PATH."""
    chosen = os.environ.get("MUSTER_BINARY")
    found = shutil.which(chosen or "muster")
    if found:
        return os.path.abspath(found)
    if chosen:
        raise BinaryNotFoundError(
            f"MUSTER_BINARY is {chosen!r}, which is not a program that can be run. "
            "Set it to the path of the muster program, or unset it to search PATH."
        )
    raise BinaryNotFoundError(
        "The muster program is not on PATH, and the muster-rdzv package does not include it. "
        "Build it with 'make build', then put bin/muster on PATH or set MUSTER_BINARY to its path."
    )
