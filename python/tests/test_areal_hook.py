"""The hook, as users get it: installed by pip beside protobuf 6, and run by a fresh interpreter."""

import os
import shutil
import subprocess
import sys

import pytest
from conftest import SOURCE, TIMEOUT, eventually, need

pytestmark = pytest.mark.integration

# What the hook relies on in AReaL's module: a factory that reconfigure() looks up, and two errors.
NAME_RESOLVE = """
class NameEntryExistsError(Exception): pass
class NameEntryNotFoundError(Exception): pass
repository = "AReaL's own"
def make_repository(config):
    return "AReaL's own"
def reconfigure(config):
    global repository
    repository = make_repository(config)
"""

USE = """
import sys, types
import google.protobuf
assert google.protobuf.__version__.startswith("6.")
from areal.utils import name_resolve
name_resolve.reconfigure(types.SimpleNamespace(type="nfs", etcd3_addr=sys.argv[1]))
repository, key = name_resolve.repository, sys.argv[2]
try:
    repository.get(key)
except name_resolve.NameEntryNotFoundError:
    repository.add(key, "first", delete_on_exit=False)
try:
    repository.add(key, "second")
except name_resolve.NameEntryExistsError:
    print(repository.get(key))
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Return a function that runs a script in a new environment, with only the given variables."""
    base = need("a Python with protobuf 6, in MUSTER_TEST_PROTOBUF6", os.environ.get("MUSTER_TEST_PROTOBUF6"))
    home = tmp_path_factory.mktemp("install")
    interpreter = home / "venv/bin/python"

    def call(*command, env=None):
        return subprocess.check_output(command, cwd=home, env=env, text=True, timeout=TIMEOUT).strip()

    call(base, "-m", "venv", "--without-pip", "venv")
    shutil.copytree(SOURCE.parent, home / "project", ignore=shutil.ignore_patterns("build", "*.egg-info"))
    pip = sys.executable, "-m", "pip", "--disable-pip-version-check"
    call(*pip, "wheel", "--no-index", "--no-build-isolation", "./project")
    call(*pip, "--python", interpreter, "install", "--no-index", *home.glob("*.whl"))
    (site,) = home.glob("venv/lib/*/site-packages")
    (site / "base.pth").write_text(call(base, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"))
    (site / "areal/utils").mkdir(parents=True)
    (site / "areal/utils/name_resolve.py").write_text(NAME_RESOLVE)
    return lambda script, *args, **env: call(interpreter, "-c", script, *args, env=env)


@pytest.mark.parametrize("env", [{}, {"MUSTER_AREAL": "0"}])
def test_switched_off_it_does_nothing(python, env):
    script = "import sys, areal.utils.name_resolve as n; print(n.make_repository(0), 'muster_rdzv' in sys.modules)"
    assert python(script, **env) == "AReaL's own False"


def test_switched_on_it_waits_for_areal(python):
    script = "import sys; print(*{'areal', 'muster_rdzv.areal', 'http.client'} & set(sys.modules))"
    assert python(script, MUSTER_AREAL="1") == ""


def test_reconfigure_gives_muster_with_areals_own_errors(python, member, trial):
    assert python(USE, f"{member.endpoint},{member.endpoint}", trial, MUSTER_AREAL="1") == "first"
    assert member.muster("get", trial) == "first\n"
    assert python(USE, "not used", trial, MUSTER_AREAL="1", MUSTER_ENDPOINTS=member.endpoint) == "first"


def test_a_process_that_never_reconfigures_and_crashes_is_lost(python, member, trial):
    script = "import os, sys, areal.utils.name_resolve as n; n.repository.add(sys.argv[1], 'host:1'); os._exit(0)"
    env = {"MUSTER_AREAL": "1", "MUSTER_AREAL_TTL": "2", "MUSTER_ENDPOINTS": member.endpoint}
    python(script, f"{trial}/workers/actor/0", **env)
    eventually(lambda: member.json("trial", "show", trial)["workers"][0].get("status") == "LOST")
