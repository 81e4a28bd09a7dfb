import shutil
import subprocess

import pytest
from conftest import need
from muster_rdzv import TLS
from muster_rdzv._gateway import parse_endpoints
from muster_rdzv._tls import Contexts
from muster_rdzv._torchrun.options import conf_flags


def make_pair(directory, name, protection="-noenc"):
    cert, key = directory / f"{name}.pem", directory / f"{name}-key.pem"
    command = f"req -x509 -newkey ed25519 {protection} -subj /CN={name}".split()
    subprocess.run([need("openssl", shutil.which("openssl")), *command, "-out", cert, "-keyout", key], check=True)
    return cert, key


def test_a_scheme_decides_and_otherwise_the_options(monkeypatch):
    def secure(tls=None):
        return [member.tls is not None for member in parse_endpoints("a:1,http://b:2,https://c:3", tls)]

    assert secure(TLS()) == [False, False, True]
    monkeypatch.setenv("MUSTER_INSECURE_SKIP_TLS_VERIFY", "true\r")
    assert secure() == [True, False, True]


def test_half_written_files_leave_the_last_context(tmp_path):
    (cert, key), (new_cert, new_key), (ca, _) = (make_pair(tmp_path, name) for name in ("old", "new", "ca"))
    contexts = Contexts(TLS(ca, cert, key))
    first = contexts.current()
    bundle = new_cert.read_text() + ca.read_text()
    ca.write_text(bundle[:-100])
    assert contexts.current() is first
    ca.write_text(bundle)
    shutil.copy(new_cert, cert)
    assert contexts.current() is first
    shutil.copy(new_key, key)
    assert len(contexts.current().get_ca_certs()) == 2


def test_bad_files_are_named_and_never_quoted(tmp_path):
    cert, key = make_pair(tmp_path, "locked", "-passout pass:hush")
    with pytest.raises(ValueError, match="locked-key.pem for TLS: the key is encrypted"):
        Contexts(TLS(cert=cert, key=key))
    with pytest.raises(ValueError, match="^PEM text was given in place of a file's path$"):
        TLS(cert=cert, key=key.read_text())


def test_torchrun_takes_the_names_of_its_etcd_back_end():
    assert conf_flags({"ca_cert": "a", "ssl_cert": "b", "key": "c"}) == ["--cacert=a", "--cert=b", "--key=c"]
