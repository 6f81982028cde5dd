"""Tests the status server's limit on open connections."""

import socket
import threading
from contextlib import closing
from http.client import HTTPConnection

from harness.servers import free_port
from shardsched.router.status import http_server


def test_a_connection_whose_thread_cannot_start_does_not_count_as_open(monkeypatch):
    def fail_to_start(_thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(http_server, "_MAX_CONNECTIONS", 1)
    address = "127.0.0.1", free_port()
    with closing(http_server.Listener(address, collector=None, metrics=None)):
        with monkeypatch.context() as patch, socket.socket() as client:
            patch.setattr(threading.Thread, "start", fail_to_start)
            client.connect(address)
            assert client.recv(1) == b""
        with closing(HTTPConnection(*address)) as connection:
            connection.request("GET", "/missing")
            assert connection.getresponse().status == 404
