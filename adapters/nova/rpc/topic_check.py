"""Keep a trial off a real cloud's queue: find out who else answers on the topic."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final

import oslo_messaging
from amqp.exceptions import AMQPError, NotFound

from shardsched.adapters.nova.rpc.errors import answer_with
from shardsched.model.errors import InvalidInput, Unreachable
from shardsched.rpc import protocol

_PROBE: Final = "shardsched: who is there?"
_TRIAL: Final = "shardsched"
_ANSWER_SECONDS = 10
# The broker deals messages to consumers in turn, and other traffic takes some of the turns.
_PROBES_PER_CONSUMER = 3
_MOST_PROBES = 192


class BaseApi:
    """What every Nova service answers. A router that serves no cloud tells a probe so."""

    target = oslo_messaging.Target(namespace="baseapi", version="1.1")

    def __init__(self, *, speaks_nova: bool, serves_cloud: bool) -> None:
        self._speaks_nova, self._serves_cloud = speaks_nova, serves_cloud

    def ping(self, _context: object, arg: object) -> object:
        if arg == _PROBE and not self._serves_cloud:
            return {"service": _TRIAL, "arg": arg}
        if not self._speaks_nova:
            answer_with(oslo_messaging.NoSuchMethod("ping"))
        return {"service": "scheduler", "arg": arg}

    def get_backdoor_port(self, _context: object) -> None:
        """There is no backdoor."""


def refuse_a_clouds_topic(transport: Any, topic: str) -> None:
    """Raises InvalidInput if a nova-scheduler, or a router in Nova mode, takes requests from the topic's queue."""
    probes = min(_PROBES_PER_CONSUMER * _consumers(transport, topic), _MOST_PROBES)
    if not probes:
        return
    # A queue's name does not include the exchange, so another control_exchange would not keep the two apart.
    exchanges = {transport.conf.control_exchange, protocol.EXCHANGE}
    with ThreadPoolExecutor(16) as pool:
        services = set(pool.map(lambda exchange: _probe(transport, topic, exchange), sorted([*exchanges] * probes)))
    if services - {_TRIAL, None}:
        raise InvalidInput(
            f"a nova-scheduler, or shardsched in Nova mode, answers on the topic {topic}, and this router would take "
            "a share of that cloud's requests. To serve the cloud, pass its nova.conf with --config-file; "
            "for a trial, use another virtual host or [router] topic"
        )


def _consumers(transport: Any, queue: str) -> int:
    """oslo.messaging has no public way to ask, and a probe of an empty queue would cost its whole timeout."""
    if not hasattr(transport._driver, "_get_connection"):
        return 0
    with transport._driver._get_connection("listen") as connection:
        try:
            return int(connection.channel.queue_declare(queue, passive=True).consumer_count)
        except NotFound:
            return 0
        except AMQPError as error:
            raise Unreachable(f"cannot look at the queue {queue}: {error}") from None


def _probe(transport: Any, topic: str, exchange: str) -> str | None:
    target = oslo_messaging.Target(exchange=exchange, topic=topic, namespace="baseapi", version="1.0")
    options = oslo_messaging.TransportOptions(at_least_once=True)
    client = oslo_messaging.get_rpc_client(transport, target, timeout=_ANSWER_SECONDS, transport_options=options)
    try:
        return str(client.call({}, "ping", arg=_PROBE)["service"])
    except (oslo_messaging.MessagingException, oslo_messaging.MessageUndeliverable):
        return None
