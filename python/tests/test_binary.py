import subprocess
import sys
from pathlib import Path

import muster_rdzv
import pytest
from muster_rdzv import BinaryNotFoundError
from muster_rdzv._binary import find_binary


@pytest.fixture(autouse=True)
def bare_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("MUSTER_BINARY", raising=False)


def test_finds_the_program_on_path(tmp_path):
    (tmp_path / "muster").touch(0o755)
    assert find_binary() == str(tmp_path / "muster")


def test_the_packages_own_program_comes_before_path(monkeypatch, tmp_path):
    record = tmp_path / "env/lib/muster_rdzv-1.dist-info/RECORD"
    own, other = tmp_path / "env/bin/muster", tmp_path / "muster"
    for file in record, own, other:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(0o755)
    record.write_text("../bin/muster,,\n")
    monkeypatch.setattr("muster_rdzv._binary.__file__", str(tmp_path / "env/lib/muster_rdzv/_binary.py"))
    assert find_binary() == str(own)
    own.unlink()
    assert find_binary() == str(other)


def test_the_variable_wins_and_may_be_relative(monkeypatch, tmp_path):
    (tmp_path / "muster").touch(0o755)
    (tmp_path / "other").touch(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MUSTER_BINARY", "./other")
    assert find_binary() == str(tmp_path / "other")


def test_a_wrong_variable_is_named_and_not_passed_over(monkeypatch, tmp_path):
    (tmp_path / "muster").touch(0o755)
    (tmp_path / "notes").touch(0o644)
    monkeypatch.setenv("MUSTER_BINARY", str(tmp_path / "notes"))
    with pytest.raises(BinaryNotFoundError, match="MUSTER_BINARY is '.*notes'"):
        find_binary()


def test_a_missing_program_says_what_to_do():
    with pytest.raises(BinaryNotFoundError, match="not on PATH.*MUSTER_BINARY"):
        find_binary()


def test_importing_the_package_leaves_torch_alone():
    script = "import sys, muster_rdzv; print('torch' in sys.modules)"
    source = Path(muster_rdzv.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", script], cwd=source, text=True) == "False\n"
