import json
import os
import re
import shutil
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src"
# Far more than a busy machine needs, so running out of it means a hang.
TIMEOUT = 120


def need(what, found):
    """Skip a test that lacks something, except in CI, which must not pass by skipping."""
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}; the Makefile provides it")
    return found


def eventually(condition):
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


class Member:
    """A cluster of one, and how to reach it."""

    def __init__(self, program, endpoint):
        self.program, self.endpoint = program, endpoint
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("MUSTER_")}
        self.env |= {"MUSTER_ENDPOINTS": endpoint, "PYTHONPATH": str(SOURCE)}

    def muster(self, *args):
        command = [self.program, *args, f"--timeout={TIMEOUT}s"]
        return subprocess.run(command, env=self.env, stdout=subprocess.PIPE, text=True).stdout

    def json(self, *args):
        return json.loads(self.muster(*args, "--json") or "{}")


def serve(home):
    program = need("muster on PATH", shutil.which("muster"))
    log = home / "log"
    command = [program, "serve", "--listen-client-urls=http://127.0.0.1:0", "--listen-peer-urls=http://127.0.0.1:0"]
    with log.open("w") as output, subprocess.Popen(command, cwd=home, env={}, stderr=output) as process:
        try:
            yield Member(program, eventually(lambda: re.search(r"endpoints=(\S+) ", log.read_text()))[1])
        finally:
            process.kill()


@pytest.fixture(scope="session")
def member(tmp_path_factory):
    yield from serve(tmp_path_factory.mktemp("member"))


@pytest.fixture
def own_member(tmp_path):
    """A member that a test may spoil for others."""
    yield from serve(tmp_path)


@pytest.fixture
def trial():
    return f"user/{uuid.uuid4().hex}/trial1"


@pytest.fixture
def spawn(member):
    """Start a Python script that knows of the member, and end it with the test."""
    children = []

    def start(script, *args):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        children.append(subprocess.Popen([sys.executable, "-uc", script, *args], env=member.env, **pipes))
        return children[-1]

    yield start
    for child in children:
        with child:
            child.kill()
