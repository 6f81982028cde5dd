"""Patches to private parts of oslo.messaging, kombu and amqp that reduce the work for each message.

Together they make calls about a sixth faster (see "Optimizations" in docs/performance.md). The messages on the wire
do not change. The patches affect the whole process, so only our services apply them, and never a client.
"""

import logging
import threading
from collections.abc import Callable
from importlib import metadata
from typing import Any

import amqp
import msgspec
from amqp.transport import TCPTransport
from kombu.message import Message
from oslo_messaging._drivers import amqpdriver, impl_rabbit
from packaging.specifiers import SpecifierSet

LOG = logging.getLogger(__name__)

# Before adding a version, read the library code that each patch replaces, and run tests/services with that version.
_KNOWN_VERSIONS = {"amqp": ">=5.2,<5.5", "kombu": ">=5.3,<5.8", "oslo.messaging": ">=18.4,<18.5"}
_POLL_SECONDS = 0.25
_READ_BYTES = 16_384
# The properties that kombu gives each message.
_PROPERTIES = {"content_type": "application/json", "content_encoding": "utf-8", "delivery_mode": 2, "priority": 0}

_patched = threading.Event()


def apply_patches() -> None:
    """Patch the libraries, unless one of them has a version that the patches were not written for."""
    if _patched.is_set():
        return
    for library, known_versions in _KNOWN_VERSIONS.items():
        if (version := metadata.version(library)) not in SpecifierSet(known_versions):
            LOG.info("RPC optimizations are off, because they have not been tested with %s %s", library, version)
            return
    # By default, after each message a reader thread wakes 1, 2, 4... ms later to acknowledge notifications. Our
    # services read no notifications, and each wake-up takes the GIL from the thread that handles the call.
    amqpdriver.ACK_REQUEUE_EVERY_SECONDS_MIN = _POLL_SECONDS
    _buffer_socket_reads()
    _publish_without_kombu()
    _set_up_retries_lazily()
    _skip_reply_acknowledgements()
    _skip_rejects_on_no_ack_queues()
    _patched.set()


def skip_acknowledgements(queue: Any) -> None:
    """Consume a kombu queue without acknowledgements, but only if the patches that make this safe are applied."""
    if _patched.is_set():
        queue.no_ack = True


def _buffer_socket_reads() -> None:
    """Replace amqp's nine small socket reads per message with large reads. amqp keeps the extra bytes in its buffer."""
    original_setup = TCPTransport._setup_transport

    def setup_transport(transport: Any) -> None:
        original_setup(transport)
        receive = transport.sock.recv
        transport._quick_recv = lambda size: receive(max(size, _READ_BYTES))

    TCPTransport._setup_transport = setup_transport


def _publish_without_kombu() -> None:
    """Bypass kombu when there is nothing to declare or compress. The broker still confirms the message."""
    original_publish = impl_rabbit.Connection._publish

    def publish(
        connection: Any,
        exchange: Any,
        envelope: Any,
        routing_key: str | None = None,
        timeout: float | None = None,
        transport_options: Any = None,
    ) -> None:
        is_declared = exchange.name in connection._declared_exchanges and not exchange.auto_delete
        if (exchange.name and not is_declared) or connection.kombu_compression or "oslo.message" not in envelope:
            original_publish(connection, exchange, envelope, routing_key, timeout, transport_options)
            return
        message = amqp.Message(msgspec.json.encode(envelope), application_headers={}, **_PROPERTIES)
        if timeout is not None:
            message.properties["expiration"] = str(int(timeout * 1000))
        mandatory = bool(transport_options and transport_options.at_least_once)
        # Use the socket's timeout and not amqp's own, because only the socket's timeout also limits how long it takes
        # to close the channel after a failure.
        with connection._transport_socket_timeout(timeout):
            connection.channel.basic_publish(message, exchange.name, routing_key or "", mandatory)

    impl_rabbit.Connection._publish = publish


def _set_up_retries_lazily() -> None:
    """Enter kombu's retry logic only after a failure, because that logic builds a class for each send and each read."""
    original_ensure = impl_rabbit.Connection.ensure

    def ensure(connection: Any, method: Callable[[], None], *arguments: Any, **options: Any) -> None:
        failures: list[Exception] = []
        if connection.channel is not None:
            try:
                method()
                return
            except Exception as error:
                failures.append(error)

        # kombu must see the first failure, so that it reconnects before it calls `method` again.
        def fail_then_retry() -> None:
            if failures:
                raise failures.pop()
            method()

        original_ensure(connection, fail_then_retry, *arguments, **options)

    impl_rabbit.Connection.ensure = ensure


def _skip_reply_acknowledgements() -> None:
    """Do not acknowledge replies. If a reply is lost with its connection, the call times out and the router retries."""
    original_declare = impl_rabbit.Consumer.declare

    def declare(consumer: Any, connection: Any) -> None:
        original_declare(consumer, connection)
        if consumer.type == "direct":
            consumer.queue.no_ack = True

    impl_rabbit.Consumer.declare = declare


def _skip_rejects_on_no_ack_queues() -> None:
    """Send no AMQP reject for a malformed message from a `no_ack` queue, because the broker would close the channel."""
    message_class: Any = Message
    original_reject = message_class.reject

    def reject(message: Any, *arguments: Any, **options: Any) -> None:
        if message.delivery_info.get("consumer_tag") not in (message.channel.no_ack_consumers or ()):
            original_reject(message, *arguments, **options)

    message_class.reject = reject
