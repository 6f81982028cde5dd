"""Lets an RPC method find out whether the caller that it is serving can still receive the reply."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from shardsched.rpc.queues import count_consumers
from shardsched.rpc.transport import translate_errors


class Caller:
    """The client that sent one RPC call, as the server sees it."""

    def __init__(self, transport: Any, message: Any) -> None:
        self._transport, self._message = transport, message
        timeout = message.client_timeout
        # The caller gives up after this many seconds without a heartbeat or a reply. None if it did not say.
        self.timeout: float | None = timeout if isinstance(timeout, int | float) and timeout > 0 else None

    def send_heartbeat(self) -> None:
        # A heartbeat fails if the caller is gone. Ignore the error, because oslo.messaging will log the missing caller
        # when it tries to send the reply.
        with contextlib.suppress(Exception):
            if self.timeout:
                self._message.heartbeat()

    def is_listening(self) -> bool:
        """Return whether a process reads the caller's reply queue. Raises Unreachable."""
        return not self._message.reply_q or count_consumers(self._transport, self._message.reply_q) > 0

    def requeue_call(self) -> None:
        """Put the call back in its queue for another server, and send no reply to it. Raises Unreachable."""
        # oslo.messaging acknowledges a call on arrival, so the broker no longer has it. Send the call again.
        original = self._message.message._raw_message
        exchange, topic = original.delivery_info["exchange"], original.delivery_info["routing_key"]
        expiration = original.properties.get("expiration")
        seconds = int(expiration) / 1000 if expiration else None
        with translate_errors("broker"), self._transport._driver._get_connection() as connection:
            connection.topic_send(exchange, topic, original.payload, timeout=seconds, retry=1)
        self._message.reply = lambda *_arguments, **_options: None


current_caller: ContextVar[Caller | None] = ContextVar("current_caller", default=None)


@contextlib.contextmanager
def serving(caller: Caller) -> Iterator[None]:
    """Set `current_caller` until the block ends."""
    token = current_caller.set(caller)
    try:
        yield
    finally:
        current_caller.reset(token)
