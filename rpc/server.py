"""Starts RPC servers that send heartbeats for long calls and lose no calls when they stop."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import oslo_messaging
from oslo_messaging.rpc.server import RPCServer

from shardsched.rpc import callers, library_patches
from shardsched.rpc.heartbeats import HeartbeatSender
from shardsched.rpc.large_messages import LargeMessageDispatcher, PartStore

ServerRole = Literal["peer", "standby", "direct"]

# A standby server can start or stop consuming the shared queue only between two reads of its connection. By default,
# one read of an idle connection lasts 5 s, so a standby server shortens its reads in order to react sooner.
_LONGEST_READ_SECONDS = 0.25


def start_server(
    transport: Any,
    topic: str,
    names: Sequence[str],
    endpoints: list[object],
    threads: int,
    role: ServerRole = "peer",
    *,
    parts: PartStore | None = None,
) -> Any:
    """Start an RPC server and return it. This blocks for as long as the broker is unreachable.

    Every server takes the calls that are addressed to one of its `names`. `role` says whether it also consumes the
    shared queue, which holds the calls that are addressed to the topic alone. A `peer` always consumes that queue,
    and a `direct` server never does. A `standby` consumes it only while it has a priority (see `set_priority`).

    If `parts` is given, a call or reply that is too large for the broker is passed through that store in parts.
    """
    target = oslo_messaging.Target(topic=topic, server=names[0])
    server_class = {"peer": _PeerServer, "standby": _StandbyServer, "direct": _DirectServer}[role]
    server = oslo_messaging.get_rpc_server(transport, target, endpoints, server_cls=server_class)
    server.other_names = names[1:]
    if parts:
        server.dispatcher = LargeMessageDispatcher(server.dispatcher, parts)
    server.start(override_pool_size=threads)
    return server


class _PeerServer(RPCServer):  # type: ignore[misc]
    """A server that always consumes the topic's shared queue. It is also the base class of the other roles."""

    other_names: Sequence[str] = ()  # The server's names besides the one in its target.

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # Replace the library's thread pool. That pool starts a new thread for every call until the pool is full, and
        # its idle threads keep polling for work.
        self._executor_cls = ThreadPoolExecutor
        self._heartbeats = HeartbeatSender()

    def _create_listener(self) -> Any:
        listener = super()._create_listener()
        # Only the RabbitMQ driver's listener has a poller with a `conn`. Other drivers are left as they are.
        poller = getattr(listener, "_poll_style_listener", None)
        if poller is not None and (connection := getattr(poller, "conn", None)):
            topic = self._target.topic
            for name in self.other_names:
                connection.declare_topic_consumer(poller.driver._get_exchange(self._target), f"{topic}.{name}", poller)
            _requeue_unread_calls_on_stop(listener, connection)
            for consumer in connection._consumers:
                self._configure_queue(consumer.queue)
                _after_each_declare(consumer, self._configure_queue)
            self._set_up_shared_queue(poller, _consumer_of(connection, topic))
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

    def _set_up_shared_queue(self, poller: Any, consumer: Any) -> None:
        """Hook for subclasses to change the consumer of the topic's shared queue, before it starts."""

    def _configure_queue(self, queue: Any) -> None:
        """Hook for subclasses to set the consumer options of one of the server's queues."""


class _StandbyServer(_PeerServer):
    """A server that consumes the topic's shared queue only while it has a priority. See `set_priority`."""

    _wanted_priority: int | None = None
    _priority: int | None = None
    _connection: Any = None

    def set_priority(self, priority: int | None) -> bool:
        """Consume the shared queue with a priority, or stop if it is None. The highest priority gets the calls.

        This does not wait for the broker. It returns whether the priority is in effect yet.
        """
        self._wanted_priority = priority
        if self._connection is None:
            return True
        # The connection lists a consumer's tag as new until the broker has started that consumer.
        return self._priority == priority and (priority is None or not self._connection._new_tags)

    def _set_up_shared_queue(self, poller: Any, consumer: Any) -> None:
        self._connection = connection = poller.conn
        _stop_consuming(connection, consumer)
        # If the broker restarts, it loses the shared queue, and drops calls until some server redeclares that queue.
        # So this server declares the shared queue whenever it declares its private queue, even while not consuming.
        private_consumer = _consumer_of(connection, f"{self._target.topic}.{self._target.server}")
        _after_each_declare(private_consumer, lambda _queue: consumer.declare(connection))
        original_consume = connection.consume

        # kombu is not thread-safe, so the thread that reads the connection changes the priority between its reads.
        def consume(timeout: float) -> None:
            if (priority := self._wanted_priority) != self._priority:
                _stop_consuming(connection, consumer)
                if priority is not None:
                    _start_consuming(connection, consumer)
                self._priority = priority
            original_consume(timeout=min(timeout, _LONGEST_READ_SECONDS))

        connection.consume = consume

    def _configure_queue(self, queue: Any) -> None:
        if queue.name == self._target.topic and self._priority is not None:
            queue.consumer_arguments = (queue.consumer_arguments or {}) | {"x-priority": self._priority}

    def _process_incoming(self, incoming: Any) -> None:
        # A call may have waited in the queue for a long time while this server was not consuming, so the RPC method
        # needs a way to check that its caller is still waiting.
        with callers.serving(callers.Caller(self.transport, incoming[0])):
            super()._process_incoming(incoming)


class _DirectServer(_PeerServer):
    """A server that takes only the calls that are addressed to it by name."""

    def _set_up_shared_queue(self, poller: Any, consumer: Any) -> None:
        # A worker's topic, and so its shared queue, is named like "scheduler.gpu". A private queue is named
        # "TOPIC.SERVER", so a router with the topic "scheduler" on a host named "gpu" has a queue of the same name.
        # A worker that consumed the queue would take that router's calls.
        _stop_consuming(poller.conn, consumer)

    def _configure_queue(self, queue: Any) -> None:
        # No other server reads this queue, so the broker need not redeliver an unfinished call.
        if queue.name == f"{self._target.topic}.{self._target.server}":
            library_patches.skip_acknowledgements(queue)


def _consumer_of(connection: Any, queue_name: str) -> Any:
    return next(consumer for consumer in connection._consumers if consumer.queue_name == queue_name)


def _stop_consuming(connection: Any, consumer: Any) -> None:
    # Remove the consumer from the connection's list, or else a reconnection would restart it.
    if (tag := connection._consumers.pop(consumer, None)) is None:
        return
    connection._new_tags.discard(tag)
    # If the connection is lost, the broker has already cancelled the consumer.
    with contextlib.suppress(Exception):
        consumer.cancel(tag)


def _start_consuming(connection: Any, consumer: Any) -> None:
    """Add a consumer to the connection's list, so that the connection's next read starts it.

    The library's `declare_consumer` would block for as long as the broker is down.
    """
    consumer._declared_on = None
    connection._consumers[consumer] = tag = next(connection._tags)
    connection._new_tags.add(tag)


def _requeue_unread_calls_on_stop(listener: Any, connection: Any) -> None:
    """Close the connection as soon as the server stops, so that the broker requeues the server's prefetched calls.

    The library would leave those calls unread while the server finishes its work, and then acknowledge and drop them.
    """
    original_stop = listener.stop

    def stop() -> None:
        original_stop()
        for consumer in connection._consumers:
            consumer.callback = lambda _message: None
        connection.close()

    listener.stop = stop


def _after_each_declare(consumer: Any, action: Callable[[Any], None]) -> None:
    """Call `action` with the consumer's queue after each reconnection, when the library creates a new queue object."""
    original_declare = consumer.declare

    def declare(connection: Any) -> None:
        original_declare(connection)
        action(consumer.queue)

    consumer.declare = declare
