"""Subclasses oslo.messaging's RabbitMQ connection, to reconnect when the broker goes silent and to add a TLS option."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from amqp.exceptions import AMQPError, RecoverableConnectionError
from oslo_messaging._drivers import impl_rabbit

_HEARTBEAT_CHECK_SECONDS = 1.0


class RabbitConnection(impl_rabbit.Connection):  # type: ignore[misc]
    """A connection that drops its socket after a timeout or missed heartbeats. oslo.messaging would reuse the socket.

    The connection also honours `ssl_enforce_hostname_verification = false`, which skips the check of the certificate's
    host name. The certificate must still be signed by `ssl_ca_file`. The option is needed because older Nova releases
    use an oslo.messaging that does not check the name. Even in a working cloud, the certificate may therefore lack the
    broker's name.
    """

    def __init__(self, conf: Any, *arguments: Any, **options: Any) -> None:
        self._verifies_hostname = conf.oslo_messaging_rabbit.ssl_enforce_hostname_verification
        self._next_heartbeat_check = 0.0
        super().__init__(conf, *arguments, **options)

    def ensure_connection(self) -> None:
        """Connect for the first time, or again after a failure."""
        if seconds := self.heartbeat_timeout_threshold:
            # oslo.messaging sets the socket's timeout only after opening a channel and declaring the queues. Set the
            # timeout now, so that a silent broker cannot block those steps forever.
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
        # oslo.messaging sends heartbeats only when no message arrives. A busy connection whose messages need no
        # acknowledgement would therefore send nothing, and the broker would close it. Errors are ignored here, because
        # the read below detects a failed connection and reconnects.
        if (now := time.monotonic()) >= self._next_heartbeat_check and self.connection.connected:
            self._next_heartbeat_check = now + _HEARTBEAT_CHECK_SECONDS
            with suppress(OSError, AMQPError):
                self.connection.heartbeat_check(rate=self.heartbeat_rate)
        super().consume(timeout)

    def _drop_socket(self) -> None:
        """Close the socket without the closing handshake, because each step of the handshake would time out too."""
        if self.connection.connected and self.connection.supports_heartbeats:
            self.connection.connection.collect()

    def _fetch_ssl_params(self) -> Any:
        params = super()._fetch_ssl_params()
        if isinstance(params, dict) and not self._verifies_hostname:
            params.pop("server_hostname", None)
        return params
