"""Errors that no retry can cure end the loops that wait out an outage."""

import threading

import pytest
from conftest import PATIENCE, eventually
from muster_rdzv._lease import Lease
from muster_rdzv._store import Store
from muster_rdzv._tls import HandshakeError


def test_a_wait_does_not_take_wrong_tls_settings_for_an_outage(member):
    with pytest.raises(HandshakeError, match="does not speak TLS"):
        Store.connect(f"https://{member.endpoint}", PATIENCE).wait("key", 5)


def test_a_lease_is_given_up_once_its_holder_cannot_log_in(own_member, caplog):
    store = Store.connect(own_member.endpoint, PATIENCE)
    before = set(threading.enumerate())
    Lease(store, 2, insistent=True).put("key", "value")
    (renewer,) = set(threading.enumerate()) - before
    store.gateway.call("auth/user/add", {"name": "root", "password": "secret"})
    store.gateway.call("auth/user/grant", {"user": "root", "role": "root"})
    store.gateway.call("auth/enable", {})
    eventually(lambda: not renewer.is_alive())
    assert "can no longer be renewed" in caplog.text
    assert "no valid credential" in caplog.text
