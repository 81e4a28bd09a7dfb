"""Errors that no retry can cure end the loops that wait out an outage."""

import pytest
from conftest import TIMEOUT, eventually
from muster_rdzv import RefusedError
from muster_rdzv._lease import Lease
from muster_rdzv._store import Store
from muster_rdzv._tls import HandshakeError
from muster_rdzv.areal import MusterNameRecordRepository


def test_a_wait_does_not_take_wrong_tls_settings_for_an_outage(member):
    with pytest.raises(HandshakeError, match="does not speak TLS"):
        Store.connect(f"https://{member.endpoint}", TIMEOUT).wait("key", 5)


def test_a_lease_is_kept_again_once_access_control_is_off_again(own_member, caplog):
    store = Store.connect(own_member.endpoint, TIMEOUT)
    lease = Lease(store, 2, restore_deleted=True)
    lease.put("key", "value")
    store.gateway.call("auth/user/add", {"name": "root", "password": "secret"})
    store.gateway.call("auth/user/grant", {"user": "root", "role": "root"})
    store.gateway.call("auth/enable", {})
    eventually(lambda: "no valid credential" in caplog.text)
    admin = Store.connect(own_member.endpoint, TIMEOUT).gateway
    admin.login.token = admin.call("auth/authenticate", {"name": "root", "password": "secret"})["token"]
    admin.call("auth/disable", {})
    store.revoke(lease._id)
    eventually(lambda: store.get("key") is not None)
    lease.close(store)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_write_replaces_a_renewing_thread_that_has_ended(own_member, monkeypatch):
    store = Store.connect(own_member.endpoint, TIMEOUT)
    lease = Lease(store, 2, restore_deleted=True)
    with monkeypatch.context() as patch:
        patch.setattr(Store, "renew", lambda *_: 1 / 0)
        lease.put("first", "value")
        eventually(lambda: not lease._renewer.is_alive())
    store.revoke(lease._id)
    lease.put("second", "value")
    eventually(lambda: store.get("first") is not None)
    lease.close(store)


def test_a_refused_call_is_not_retried(member):
    with pytest.raises(RefusedError):
        MusterNameRecordRepository(member.endpoint, timeout=TIMEOUT).add("k" * 1_000_000, "value")
