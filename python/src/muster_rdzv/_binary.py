"""Find the muster program."""

from __future__ import annotations

import os
import shutil
from pathlib import Path


class BinaryNotFoundError(FileNotFoundError):
    """The muster program is not installed, or not where MUSTER_BINARY says."""


def find_binary() -> str:
    """Return the absolute path of the program: MUSTER_BINARY, else the one installed with this package, else PATH's."""
    chosen = os.environ.get("MUSTER_BINARY")
    found = shutil.which(chosen) if chosen else _installed_with_package() or shutil.which("muster")
    if found:
        return os.path.abspath(found)
    if chosen:
        raise BinaryNotFoundError(
            f"MUSTER_BINARY is {chosen!r}, which is not a program that can be run. "
            "Set it to the path of the muster program, or unset it."
        )
    raise BinaryNotFoundError(
        "The muster program is not on PATH, and did not come with this copy of muster-rdzv. "
        "Put it on PATH or set MUSTER_BINARY to its path. Or get it with the package: in a checkout of muster, "
        "run 'pip install ./python' with Go on PATH, or 'pip install --force-reinstall' a wheel from 'make dist'."
    )


def _installed_with_package() -> str | None:
    """Ask pip's record, since the environment's bin directory need not be on PATH."""
    from importlib import metadata  # slow to import, and most users of the package never come here

    for package in metadata.distributions(name="muster-rdzv", path=[str(Path(__file__).parents[1])]):
        for file in package.files or []:
            if file.name == "muster":
                return shutil.which(os.path.realpath(str(file.locate())))
    return None
