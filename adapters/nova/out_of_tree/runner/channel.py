"""The runner's end of a socket to a shardsched worker. The runner is the program that runs out-of-tree classes.

Each message is one line of JSON. The worker sends a `method` and its `arguments`. The runner replies with any number of
`running` and `log` messages, and then with a `result` or an `error`. Standard output is not used, so a filter or
weigher class may print.
"""

from __future__ import annotations

import json
import logging
import socket
import threading
from collections.abc import Iterator
from typing import Any


class WorkerConnection:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._lock = threading.RLock()  # A class may log from threads of its own.
        self._running = ""

    def receive(self) -> Iterator[dict[str, Any]]:
        return map(json.loads, self._connection.makefile("rb"))

    def send(self, **message: object) -> None:
        line = json.dumps(message).encode() + b"\n"
        with self._lock:
            self._connection.sendall(line)

    def set_running(self, name: str) -> None:
        """Tell the worker which class runs next. The worker restarts the time-out and blames failures on that class."""
        self._running = name
        self.send(running=name)

    def restart_timeout(self) -> None:
        self.send(running=self._running)

    def close(self) -> None:
        self._connection.close()


class LogForwarder(logging.Handler):
    """Sends log records to the worker, which writes them to its own log."""

    def __init__(self, channel: WorkerConnection) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._channel.send(log=[record.levelno, f"{record.name}: {self.format(record)}"])
        except Exception:
            self.handleError(record)


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
