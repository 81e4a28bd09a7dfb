"""Put the muster program in the wheel, so that pip installs it beside torchrun. All else is in pyproject.toml.

The program is the file that MUSTER_WHEEL_PROGRAM names, or else is compiled from this checkout.
Without Go the package is built without it, which is enough for AReaL.
"""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

from setuptools import Command, setup

CHECKOUT = Path(__file__).resolve().parents[1]
PREBUILT = os.environ.get("MUSTER_WHEEL_PROGRAM")


class BuildProgram(Command):
    """Stands in for build_scripts, which would read the program as text."""

    def initialize_options(self) -> None:
        self.build_dir = None

    def finalize_options(self) -> None:
        self.set_undefined_options("build", ("build_scripts", "build_dir"))

    def get_source_files(self) -> list[str]:
        return []

    def run(self) -> None:
        program = Path(str(self.build_dir), "muster").absolute()
        program.parent.mkdir(parents=True, exist_ok=True)
        if PREBUILT:
            shutil.copy(PREBUILT, program)
            return
        command = ["go", "build", "-trimpath", "-ldflags=-s -w", "-o", str(program), "./cmd/muster"]
        if subprocess.run(command, cwd=CHECKOUT, env={**os.environ, "CGO_ENABLED": "0"}).returncode:
            raise SystemExit(
                "Go could not compile muster: see above, and go.mod for the version it needs. "
                "With no go on PATH, this package installs without the program."
            )


if PREBUILT or (shutil.which("go") and (CHECKOUT / "cmd/muster").is_dir()):
    setup(
        scripts=["muster"],
        cmdclass={"build_scripts": BuildProgram},
        options={"bdist_wheel": {"plat_name": sysconfig.get_platform()}},
    )
else:
    setup()
