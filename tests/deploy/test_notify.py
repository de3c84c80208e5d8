import os
import socket
import sys
import uuid

import pytest

from tickwork.scheduler.leader import server


@pytest.fixture
def receiver(tmp_path_factory, monkeypatch):
    path = str(tmp_path_factory.mktemp("sd") / "n")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as bound:
        bound.bind(path)
        bound.settimeout(30)
        monkeypatch.setenv("NOTIFY_SOCKET", path)
        yield bound


def test_a_manager_that_stops_reading_or_leaves_never_holds_up_the_sender(receiver):
    for _ in range(2_000):
        server.notify("WATCHDOG=1")

    assert receiver.recv(100) == b"WATCHDOG=1"
    receiver.close()
    server.notify("WATCHDOG=1")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has abstract sockets")
def test_a_message_reaches_an_abstract_socket(monkeypatch):
    name = str(uuid.uuid4())
    monkeypatch.setenv("NOTIFY_SOCKET", f"@{name}")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as bound:
        bound.bind(f"\0{name}")
        server.notify("READY=1")

        assert bound.recv(100, socket.MSG_DONTWAIT) == b"READY=1"


@pytest.mark.parametrize(
    ("microseconds", "owner", "seconds"),
    [("1500000", "us", 1.5), ("1500000", None, 1.5), ("1500000", "0", None), ("0", None, None), ("", None, None)],
)
def test_the_watchdog_binds_only_the_process_that_it_names(monkeypatch, microseconds, owner, seconds):
    monkeypatch.setenv("WATCHDOG_USEC", microseconds)
    monkeypatch.delenv("WATCHDOG_PID", raising=False)
    if owner:
        monkeypatch.setenv("WATCHDOG_PID", str(os.getpid()) if owner == "us" else owner)

    assert server.watchdog_seconds() == seconds
