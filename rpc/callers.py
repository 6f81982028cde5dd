"""Lets an RPC method find out whether the caller that it is serving can still receive the reply."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from shardsched.rpc.queues import count_consumers


class Caller:
    def __init__(self, transport: Any, message: Any) -> None:
        self._transport, self._message = transport, message
        timeout = message.client_timeout
        # The caller gives up after this many seconds without a heartbeat or a reply. None if it did not say.
        self.timeout: float | None = timeout if isinstance(timeout, int | float) and timeout > 0 else None

    def send_heartbeat(self) -> None:
        # oslo.messaging reports a missing reply queue when it sends the reply.
        with contextlib.suppress(Exception):
            if self.timeout:
                self._message.heartbeat()

    def is_listening(self) -> bool:
        """Return whether a process reads the caller's reply queue. Raises Unreachable."""
        return not self._message.reply_q or count_consumers(self._transport, self._message.reply_q) > 0


current_caller: ContextVar[Caller | None] = ContextVar("current_caller", default=None)


@contextlib.contextmanager
def serving(caller: Caller) -> Iterator[None]:
    token = current_caller.set(caller)
    try:
        yield
    finally:
        current_caller.reset(token)
