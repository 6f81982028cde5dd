"""A client's calls over the broker, sent again when a router dies or the broker restarts."""

import secrets
import threading
import time
from collections.abc import Mapping
from typing import Any

import oslo_messaging
from oslo_config import cfg

from shardsched.model.errors import Unreachable
from shardsched.rpc import protocol
from shardsched.rpc.transport import SEND_RETRIES, open_transport, translated

_PAUSE_SECONDS = 0.25


class BrokerChannel:
    """A router that fell silent may only be frozen, and act on its copy of a call when it wakes. So each copy has a
    token, and calls carry the tokens of the copies that went unanswered, which the router that gets them cancels.
    """

    def __init__(self, transport: Any, topic: str, exchange: str | None, timeout: float) -> None:
        self._owns_transport = isinstance(transport, str)
        if isinstance(transport, str):
            conf = cfg.ConfigOpts()
            conf([], default_config_files=[], default_config_dirs=[])
            transport, exchange = open_transport(conf, transport), exchange or protocol.EXCHANGE
        self._transport, self._timeout = transport, timeout
        self._callee = f"router on the topic {topic}"
        self._has_connected = False
        self._unanswered: set[str] = set()
        self._lock = threading.Lock()
        target = oslo_messaging.Target(
            exchange=exchange, topic=topic, namespace=protocol.NAMESPACE, version=protocol.VERSION
        )
        options = oslo_messaging.TransportOptions(at_least_once=True)
        self._client = oslo_messaging.get_rpc_client(transport, target, retry=SEND_RETRIES, transport_options=options)

    def call(self, method: str, arguments: Mapping[str, Any], timeout: float | None = None) -> Any:
        give_up_at = time.monotonic() + (timeout or self._timeout)
        if not self._has_connected:
            # A wrong address should fail at once. But a first call opens its reply queue's connection, which ignores
            # `retry`; a cast has no reply.
            with translated(self._callee):
                self._client.cast({}, "ping")
            self._has_connected = True
        copies: list[str] = []
        while True:
            try:
                copies.append(secrets.token_hex(16))
                return self._send(method, arguments, give_up_at - time.monotonic(), copies)
            except Unreachable:
                if time.monotonic() + 2 * _PAUSE_SECONDS > give_up_at:
                    raise
                time.sleep(_PAUSE_SECONDS)

    def close(self) -> None:
        if self._owns_transport:
            self._transport.cleanup()

    def _send(self, method: str, arguments: Mapping[str, Any], seconds: float, copies: list[str]) -> Any:
        *earlier, token = copies
        # Even if another call has had it cancelled, the last copy's token tells the router that this one is resent.
        own = [] if method in protocol.READING_METHODS else earlier[-1:]
        with self._lock:
            abandoned = list(dict.fromkeys([*own, *self._unanswered]))[: protocol.MOST_ABANDONED]
        silence = protocol.SILENCE_SECONDS if seconds > protocol.SILENCE_SECONDS else None
        client = self._client.prepare(timeout=max(seconds, _PAUSE_SECONDS), call_monitor_timeout=silence)
        try:
            with translated(self._callee):
                answer = client.call({protocol.CALL_KEY: token, protocol.ABANDONED_KEY: abandoned}, method, **arguments)
        except Unreachable:
            if method not in protocol.READING_METHODS:
                with self._lock:
                    self._unanswered.add(token)
            raise
        # An error may mean that the router could not cancel them.
        if abandoned and not (isinstance(answer, dict) and answer.get("status") == "error"):
            with self._lock:
                self._unanswered.difference_update(abandoned)
        return answer
