"""Transports and servers of oslo.messaging, with its failures put in our terms."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Literal

import oslo_messaging
from amqp.exceptions import AMQPError
from kombu.exceptions import KombuError
from oslo_config import cfg
from oslo_messaging.rpc.server import RPCServer

from shardsched.model.errors import InvalidInput, SchedulerError, Unreachable
from shardsched.rpc.heartbeats import Heartbeats

Role = Literal["peer", "preferred", "addressed"]

# The library's default is to try to send for ever, and its timeout only starts once a send has succeeded.
SEND_RETRIES = 2
# The library's pause between tries grows to 30 s, so a service could stay deaf that long after the broker is back.
_RECONNECT_SECONDS = 2


def open_transport(conf: cfg.ConfigOpts, url: str | None = None) -> Any:
    try:
        transport = oslo_messaging.get_rpc_transport(conf, url=url)
    except (oslo_messaging.InvalidTransportURL, oslo_messaging.DriverLoadFailure):
        # The library's messages may quote the password.
        raise InvalidInput("transport_url is not a broker's URL, such as rabbit://USER:PASSWORD@HOST:5672/") from None
    if "oslo_messaging_rabbit" in conf and "rabbit_interval_max" in conf.oslo_messaging_rabbit:
        conf.set_default("rabbit_interval_max", _RECONNECT_SECONDS, "oslo_messaging_rabbit")
    return transport


@contextmanager
def translated(callee: str) -> Iterator[None]:
    try:
        yield
    except oslo_messaging.MessagingTimeout:
        raise Unreachable(f"no {callee} answered in time") from None
    except oslo_messaging.MessageUndeliverable:
        raise Unreachable(f"no {callee} is listening; start one, or check control_exchange") from None
    except oslo_messaging.RemoteError as error:
        raise SchedulerError(f"the {callee} failed: {error.exc_type}: {error.value}") from None
    except (oslo_messaging.MessagingException, KombuError, AMQPError, OSError) as error:
        raise Unreachable(f"cannot reach the broker: {error}") from None


class _Server(RPCServer):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # The library's own pool starts a thread for every call until it is full, and each idle thread polls.
        self._executor_cls = ThreadPoolExecutor
        self._heartbeats = Heartbeats()

    def _create_listener(self) -> Any:
        listener = super()._create_listener()
        # Only RabbitMQ's driver has this connection.
        if connection := getattr(getattr(listener, "_poll_style_listener", None), "conn", None):
            _hand_back_on_stop(listener, connection)
            for consumer in connection._consumers:
                _on_declaring(consumer, self._adjust)
        cleanup = listener.cleanup

        # It runs once the last call is answered. `wait` cannot be overridden, as the library orders calls by its mark.
        def close() -> None:
            self._heartbeats.close()
            cleanup()

        listener.cleanup = close
        return listener

    def _process_incoming(self, incoming: Any) -> None:
        with self._heartbeats.during(incoming[0]):
            super()._process_incoming(incoming)

    def _adjust(self, queue: Any) -> None:
        """Change how one of its queues is consumed."""


class _PreferredServer(_Server):
    def _adjust(self, queue: Any) -> None:
        if queue.name == self._target.topic:
            queue.consumer_arguments = (queue.consumer_arguments or {}) | {"x-priority": 1}


class _AddressedServer(_Server):
    """Nobody else reads its queue, so a call that it does not finish need not go back there."""

    def _adjust(self, queue: Any) -> None:
        if queue.name == f"{self._target.topic}.{self._target.server}":
            queue.no_ack = True


def _hand_back_on_stop(listener: Any, connection: Any) -> None:
    """Return to the broker at once the calls that it has sent but that were not yet read.

    The library leaves them unread while it finishes its work, and as it closes it acknowledges and drops them.
    """
    stop = listener.stop

    def stop_and_close() -> None:
        stop()
        for consumer in connection._consumers:
            consumer.callback = lambda _message: None
        connection.close()

    listener.stop = stop_and_close


def _on_declaring(consumer: Any, adjust: Callable[[Any], None]) -> None:
    """The library makes the consumer's queue anew at each reconnection."""
    declare = consumer.declare

    def declare_and_adjust(connection: Any) -> None:
        declare(connection)
        adjust(consumer.queue)

    adjust(consumer.queue)
    consumer.declare = declare_and_adjust


def listen(transport: Any, topic: str, server: str, endpoints: list[object], threads: int, role: Role = "peer") -> Any:
    """Start serving. Waits for as long as the broker is away.

    The broker gives the topic's other consumers nothing while a `preferred` one listens. An `addressed` one is called
    only by its name.
    """
    target = oslo_messaging.Target(topic=topic, server=server)
    kind = {"peer": _Server, "preferred": _PreferredServer, "addressed": _AddressedServer}[role]
    running = oslo_messaging.get_rpc_server(transport, target, endpoints, server_cls=kind)
    running.start(override_pool_size=threads)
    return running
