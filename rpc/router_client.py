"""Sends a client's calls to the routers, and retries them when a router dies or the broker restarts."""

import functools
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import oslo_messaging
from oslo_config import cfg

from shardsched.concurrency.retry import Backoff, retry
from shardsched.model.errors import Unreachable, raise_if_failed
from shardsched.rpc import protocol
from shardsched.rpc.large_messages import call_with_parts
from shardsched.rpc.transient_queues import require_reply_queue_permitted
from shardsched.rpc.transport import SEND_RETRIES, open_transport, translate_errors

_RETRY_PAUSE_SECONDS = 0.25
_MIN_ATTEMPT_SECONDS = 0.25


class RouterClient:
    """RPC client for the public API.

    If a router does not reply, it might be frozen rather than dead, and could still run the call when it resumes. To
    prevent that, each attempt has a token. Later calls carry the tokens of unanswered attempts, and the router that
    receives those tokens cancels the attempts.
    """

    def __init__(self, transport: Any, topic: str, exchange: str | None, timeout: float) -> None:
        self._owns_transport = isinstance(transport, str)
        if isinstance(transport, str):
            conf = cfg.ConfigOpts()
            conf([], default_config_files=[], default_config_dirs=[])
            transport, exchange = open_transport(conf, transport), exchange or protocol.EXCHANGE
        self._transport, self._timeout = transport, timeout
        self._callee = f"router on the topic {topic}"  # Names the service in error messages.
        self._has_connected = False
        self._unanswered_tokens: set[str] = set()
        self._lock = threading.Lock()
        target = oslo_messaging.Target(exchange, topic, namespace=protocol.NAMESPACE, version=protocol.VERSION)
        options = oslo_messaging.TransportOptions(at_least_once=True)
        self._client = oslo_messaging.get_rpc_client(transport, target, retry=SEND_RETRIES, transport_options=options)

    def call(self, method: str, arguments: Mapping[str, Any], timeout: float | None = None) -> Any:
        deadline = time.monotonic() + (timeout or self._timeout)
        if not self._has_connected:
            # A wrong broker address should fail at once. A call would retry for ever, because the connection for its
            # reply queue ignores `retry`. So test the address with a cast, which needs no reply queue.
            with translate_errors(self._callee):
                self._client.cast({}, "ping")
                require_reply_queue_permitted(self._transport)
            self._has_connected = True
        # The arguments are read more than once, which an iterator does not allow.
        reusable = {name: list(value) if isinstance(value, Iterator) else value for name, value in arguments.items()}
        send = functools.partial(self._send_until_answered, deadline)
        return call_with_parts(_RouterPartStore(send), functools.partial(send, method), reusable)

    def close(self) -> None:
        if self._owns_transport:
            self._transport.cleanup()

    def _send_until_answered(self, deadline: float, method: str, arguments: Mapping[str, Any]) -> Any:
        tokens: list[str] = []

        def attempt() -> Any:
            tokens.append(secrets.token_hex(16))
            return self._send(method, arguments, deadline - time.monotonic(), tokens)

        return retry(attempt, Unreachable, Backoff(_RETRY_PAUSE_SECONDS, deadline=deadline - _MIN_ATTEMPT_SECONDS))

    def _send(self, method: str, arguments: Mapping[str, Any], timeout: float, tokens: list[str]) -> Any:
        """Make one attempt. `tokens` has one token per attempt of this call, and the last is the current attempt's."""
        *earlier_tokens, token = tokens
        is_write = method not in protocol.READ_ONLY_METHODS
        # Send the previous attempt's token even if that attempt is already cancelled, because the token tells the
        # router that this call is a retry.
        previous_token = earlier_tokens[-1:] if is_write else []
        with self._lock:
            abandoned = list(dict.fromkeys([*previous_token, *self._unanswered_tokens]))
        del abandoned[protocol.MAX_ABANDONED_TOKENS :]
        monitor_timeout = protocol.CALL_MONITOR_SECONDS if timeout > protocol.CALL_MONITOR_SECONDS else None
        client = self._client.prepare(timeout=max(timeout, _MIN_ATTEMPT_SECONDS), call_monitor_timeout=monitor_timeout)
        context = {protocol.CALL_KEY: token, protocol.ABANDONED_KEY: abandoned, protocol.PARTS_KEY: True}
        try:
            with translate_errors(self._callee):
                reply = client.call(context, method, **arguments)
        except Unreachable:
            if is_write:
                with self._lock:
                    self._unanswered_tokens.add(token)
            raise
        # After an error reply the tokens are kept, because the router may have failed to cancel their attempts.
        if abandoned and not _is_error(reply):
            with self._lock:
                self._unanswered_tokens.difference_update(abandoned)
        return reply


def _is_error(reply: object) -> bool:
    content = reply.get(protocol.PARTS_KEY, reply) if isinstance(reply, dict) else {}
    return bool(content.get("status") == "error")


class _RouterPartStore:
    """Stores and reads the parts of large messages through the routers, because a client has no database.

    Here `token` identifies a large message. It is unrelated to the token of an attempt.
    """

    def __init__(self, send: Callable[[str, Mapping[str, Any]], Any]) -> None:
        self._send = send

    def put_part(self, token: str, number: int, text: str) -> None:
        raise_if_failed(self._send("put_part", {"token": token, "number": number, "text": text}))

    def get_part(self, token: str, number: int) -> str:
        raise_if_failed(reply := self._send("get_part", {"token": token, "number": number}))
        return str(reply["text"])
