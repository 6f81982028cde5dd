"""oslo.messaging's connection to RabbitMQ, changed to recover from silence and to honour one more TLS option."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from amqp.exceptions import AMQPError, RecoverableConnectionError
from oslo_messaging._drivers import impl_rabbit

_HEARTBEAT_CHECK_SECONDS = 1.0


class RabbitConnection(impl_rabbit.Connection):  # type: ignore[misc]
    """Drops a socket that has timed out or missed its heartbeats. The library would try to use it again.

    It also honours `ssl_enforce_hostname_verification = false`. The certificate must still be signed by `ssl_ca_file`.
    The oslo.messaging of older Nova releases does not check the name, so a working cloud's certificate may lack it.
    """

    def __init__(self, conf: Any, *arguments: Any, **options: Any) -> None:
        self._checks_name = conf.oslo_messaging_rabbit.ssl_enforce_hostname_verification
        self._next_heartbeat_check = 0.0
        super().__init__(conf, *arguments, **options)

    def ensure_connection(self) -> None:
        """Connect for the first time, or again after a failure."""
        if seconds := self.heartbeat_timeout_threshold:
            # The library sets the socket's timeout only after it has opened a channel and declared the queues.
            self.connection.transport_options |= {"read_timeout": seconds, "write_timeout": seconds}
        self._drop_socket()
        super().ensure_connection()

    def ensure(self, method: Callable[[], None], *arguments: Any, **options: Any) -> None:
        def call_and_drop_silent_socket() -> None:
            try:
                method()
            except (TimeoutError, RecoverableConnectionError):
                self._drop_socket()
                raise

        super().ensure(call_and_drop_silent_socket, *arguments, **options)

    def consume(self, timeout: float | None = None) -> None:
        # The library sends heartbeats only when no message arrives, so the broker would close a busy connection whose
        # messages need no acknowledgement. If the connection has failed, the read below finds that out and reconnects.
        if (now := time.monotonic()) >= self._next_heartbeat_check and self.connection.connected:
            self._next_heartbeat_check = now + _HEARTBEAT_CHECK_SECONDS
            with suppress(OSError, AMQPError):
                self.connection.heartbeat_check(rate=self.heartbeat_rate)
        super().consume(timeout)

    def _drop_socket(self) -> None:
        """Close the socket without the closing handshake, whose every step would wait for another timeout."""
        if self.connection.connected and self.connection.supports_heartbeats:
            self.connection.connection.collect()

    def _fetch_ssl_params(self) -> Any:
        params = super()._fetch_ssl_params()
        if isinstance(params, dict) and not self._checks_name:
            params.pop("server_hostname", None)
        return params
