"""Work that oslo.messaging, kombu and amqp do for every message, and that our services can spare.

These change the libraries for all that a process serves and calls, so a client must not take them. The messages on the
wire stay the same.
"""

import functools
from collections.abc import Callable
from typing import Any

import amqp
import msgspec
from amqp.transport import TCPTransport
from kombu.message import Message
from oslo_messaging._drivers import amqpdriver, impl_rabbit

_POLL_SECONDS = 0.25
_READ_BYTES = 16_384
# What kombu would give each message.
_PROPERTIES = {"content_type": "application/json", "content_encoding": "utf-8", "delivery_mode": 2, "priority": 0}


@functools.cache
def take_shortcuts() -> None:
    # After each message the readers wake 1, 2, 4... ms later, to acknowledge notifications. We read none, and each
    # waking takes the interpreter from the thread that has the call.
    amqpdriver.ACK_REQUEUE_EVERY_SECONDS_MIN = _POLL_SECONDS
    _read_ahead()
    _publish_past_kombu()
    _try_before_preparing_to_retry()
    _take_replies_unacknowledged()
    _reject_only_what_awaits_acknowledgement()


def _read_ahead() -> None:
    """amqp asks the socket for each part of each frame, nine times a message, though it can keep a surplus."""
    set_up = TCPTransport._setup_transport

    def set_up_and_read_ahead(transport: Any) -> None:
        set_up(transport)
        receive = transport.sock.recv
        transport._quick_recv = lambda wanted: receive(max(wanted, _READ_BYTES))

    TCPTransport._setup_transport = set_up_and_read_ahead


def _publish_past_kombu() -> None:
    """Where there is nothing to declare or compress, amqp can send by itself. The broker still confirms it."""
    publish = impl_rabbit.Connection._publish

    def publish_directly(
        connection: Any,
        exchange: Any,
        envelope: Any,
        routing_key: str | None = None,
        timeout: float | None = None,
        transport_options: Any = None,
    ) -> None:
        is_declared = exchange.name in connection._declared_exchanges and not exchange.auto_delete
        if (exchange.name and not is_declared) or connection.kombu_compression or "oslo.message" not in envelope:
            publish(connection, exchange, envelope, routing_key, timeout, transport_options)
            return
        message = amqp.Message(msgspec.json.encode(envelope), application_headers={}, **_PROPERTIES)
        if timeout is not None:
            message.properties["expiration"] = str(int(timeout * 1000))
        mandatory = bool(transport_options and transport_options.at_least_once)
        # Unlike amqp's own timeout, this one also bounds the closing of the channel after a failure.
        with connection._transport_socket_timeout(timeout):
            connection.channel.basic_publish(message, exchange.name, routing_key or "", mandatory)

    impl_rabbit.Connection._publish = publish_directly


def _try_before_preparing_to_retry() -> None:
    """kombu builds a class for each send and each read, in case it fails. A failure here is handed to it as its own."""
    ensure = impl_rabbit.Connection.ensure

    def try_then_ensure(connection: Any, method: Callable[[], None], *arguments: Any, **options: Any) -> None:
        failures: list[Exception] = []
        if connection.channel is not None:
            try:
                method()
                return
            except Exception as error:
                failures.append(error)

        def fail_then_retry() -> None:
            if failures:
                raise failures.pop()
            method()

        ensure(connection, fail_then_retry, *arguments, **options)

    impl_rabbit.Connection.ensure = try_then_ensure


def _take_replies_unacknowledged() -> None:
    """A reply that is lost with its connection is a worker's silence, and the router asks again."""
    declare = impl_rabbit.Consumer.declare

    def declare_and_mark(consumer: Any, connection: Any) -> None:
        declare(consumer, connection)
        if consumer.type == "direct":
            consumer.queue.no_ack = True

    impl_rabbit.Consumer.declare = declare_and_mark


def _reject_only_what_awaits_acknowledgement() -> None:
    """The library rejects a message that it cannot read. If no answer was owed, the broker would close the channel."""
    kind: Any = Message
    reject = kind.reject

    def reject_if_owed(message: Any, *arguments: Any, **options: Any) -> None:
        if message.delivery_info.get("consumer_tag") not in (message.channel.no_ack_consumers or ()):
            reject(message, *arguments, **options)

    kind.reject = reject_if_owed
