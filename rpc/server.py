"""Starts RPC servers that send heartbeats for long calls and lose no calls when they stop."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import oslo_messaging
from oslo_messaging.rpc.server import RPCServer

from shardsched.rpc import library_patches
from shardsched.rpc.heartbeats import HeartbeatSender

ServerRole = Literal["peer", "preferred", "direct"]


def start_server(
    transport: Any, topic: str, name: str, endpoints: list[object], threads: int, role: ServerRole = "peer"
) -> Any:
    """Start an RPC server and return it. This blocks for as long as the broker is unreachable.

    A `peer` shares the topic's calls with the other servers. While a `preferred` server listens, the broker sends no
    calls to the peers. A `direct` server is only ever called by its name.
    """
    target = oslo_messaging.Target(topic=topic, server=name)
    server_class = {"peer": _PeerServer, "preferred": _PreferredServer, "direct": _DirectServer}[role]
    server = oslo_messaging.get_rpc_server(transport, target, endpoints, server_cls=server_class)
    server.start(override_pool_size=threads)
    return server


class _PeerServer(RPCServer):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # The library's own pool starts a thread for every call until it is full, and each idle thread polls.
        self._executor_cls = ThreadPoolExecutor
        self._heartbeats = HeartbeatSender()

    def _create_listener(self) -> Any:
        listener = super()._create_listener()
        # Only the RabbitMQ driver has this connection.
        if connection := getattr(getattr(listener, "_poll_style_listener", None), "conn", None):
            _requeue_unread_calls_on_stop(listener, connection)
            for consumer in connection._consumers:
                _configure_on_each_declare(consumer, self._configure_queue)
        original_cleanup = listener.cleanup

        # This runs after the last call is answered. Overriding `wait` instead would drop the decorator with which
        # the library orders `start`, `stop` and `wait`.
        def cleanup() -> None:
            self._heartbeats.close()
            original_cleanup()

        listener.cleanup = cleanup
        return listener

    def _process_incoming(self, incoming: Any) -> None:
        with self._heartbeats.monitor(incoming[0]):
            super()._process_incoming(incoming)

    def _configure_queue(self, queue: Any) -> None:
        """Hook for subclasses to set the consumer options of one of the server's queues."""


class _PreferredServer(_PeerServer):
    def _configure_queue(self, queue: Any) -> None:
        if queue.name == self._target.topic:
            queue.consumer_arguments = (queue.consumer_arguments or {}) | {"x-priority": 1}


class _DirectServer(_PeerServer):
    def _configure_queue(self, queue: Any) -> None:
        # No other server reads this queue, so the broker need not redeliver an unfinished call.
        if queue.name == f"{self._target.topic}.{self._target.server}":
            library_patches.skip_acknowledgements(queue)


def _requeue_unread_calls_on_stop(listener: Any, connection: Any) -> None:
    """Close the connection as soon as the server stops, so that the broker requeues the calls that it prefetched.

    The library would leave those calls unread while it finishes its work, and then acknowledge and drop them.
    """
    original_stop = listener.stop

    def stop() -> None:
        original_stop()
        for consumer in connection._consumers:
            consumer.callback = lambda _message: None
        connection.close()

    listener.stop = stop


def _configure_on_each_declare(consumer: Any, configure: Callable[[Any], None]) -> None:
    """Configure the consumer's queue now and after each reconnection, when the library creates a new queue object."""
    original_declare = consumer.declare

    def declare(connection: Any) -> None:
        original_declare(connection)
        configure(consumer.queue)

    configure(consumer.queue)
    consumer.declare = declare
