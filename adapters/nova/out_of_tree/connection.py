"""The worker's end of a socket to a process that runs out-of-tree classes (filters and weighers for nova-scheduler).

`runner/channel.py` describes the messages.
"""

import json
import logging
import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from shardsched.conf.parsing.problems import mask_password

LOG = logging.getLogger(__name__)

_READ_BYTES = 1 << 18
_SLOW_SECONDS = 0.25


class CallFailed(Exception):
    """Raised when a call raises an exception or times out, or when the process ends.

    `culprit` is the name of the out-of-tree class that was running. It is empty if no class had started.
    """

    def __init__(self, culprit: str, cause: str) -> None:
        super().__init__(mask_password(cause))
        self.culprit = culprit


class NoReply(CallFailed):
    """Raised when the process hangs or has ended. The process cannot be used again."""


class Connection:
    def __init__(self, connected: socket.socket) -> None:
        self._socket, self._buffer = connected, bytearray()
        self.log_prefix = ""
        # After _SLOW_SECONDS without a reply, this function is called repeatedly until the reply arrives.
        self.on_slow: Callable[[], None] = lambda: None

    def call(self, method: str, timeout: float, **arguments: object) -> Any:
        # A failed send is ignored, because `read_result` raises NoReply if the process has ended.
        with suppress(OSError):
            self._socket.settimeout(timeout)
            self._socket.sendall(msgspec.json.encode({"method": method, "arguments": arguments}) + b"\n")
        return self.read_result(timeout)

    def read_result(self, timeout: float) -> Any:
        """Return the next result. The `timeout` restarts whenever the process begins to run another class."""
        running_class, started = "", time.monotonic()
        deadline = started + timeout
        while True:
            try:
                message = self._read_message(started, deadline)
            except TimeoutError:
                raise NoReply(running_class, f"it did not return within {timeout:g} s") from None
            except OSError:
                raise NoReply(running_class, "its process ended") from None
            match message:
                case {"running": running_class}:
                    deadline = time.monotonic() + timeout
                case {"log": [level, text]}:
                    LOG.log(level, "%s%s", self.log_prefix, mask_password(text))
                case {"error": cause}:
                    raise CallFailed(running_class, cause)
                case _:
                    return message["result"]

    def has_ended(self) -> bool:
        poll = select.poll()
        poll.register(self._socket, select.POLLHUP)
        return bool(poll.poll(0))

    def close(self) -> None:
        self._socket.close()

    def _read_message(self, started: float, deadline: float) -> Any:
        while (end := self._buffer.find(b"\n")) < 0:
            if (now := time.monotonic()) >= deadline:
                raise TimeoutError
            if now - started >= _SLOW_SECONDS:
                self.on_slow()
            self._socket.settimeout(_SLOW_SECONDS)
            with suppress(TimeoutError):
                if not (data := self._socket.recv(_READ_BYTES)):
                    raise ConnectionError
                self._buffer += data
        message = json.loads(self._buffer[:end])  # msgspec would refuse a lone surrogate in a class's log line.
        del self._buffer[: end + 1]
        return message
