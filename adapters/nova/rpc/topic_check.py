"""Checks that a router outside Nova mode does not share its RPC topic with a real cloud's scheduler."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final

import oslo_messaging

from shardsched.adapters.nova.rpc.errors import raise_to_caller
from shardsched.model.errors import InvalidInput
from shardsched.rpc import protocol
from shardsched.rpc.queues import count_consumers

_PROBE: Final = "shardsched: who is there?"
_STANDALONE_SERVICE: Final = "shardsched"
_PROBE_TIMEOUT_SECONDS = 10
# The broker delivers round-robin, interleaved with other traffic, so one probe per consumer could miss a consumer.
_PROBES_PER_CONSUMER = 3
_MAX_PROBES = 192


class BaseApi:
    """Implements the `baseapi` methods that every Nova service has.

    A router is in Nova mode if it serves a real cloud. Any other router gives a special reply to the probe of
    `require_no_nova_on_topic`, so that it is not mistaken for a real cloud's scheduler.
    `nova_protocol` is true if the router answers Nova's RPC API, with or without a real cloud.
    """

    target = oslo_messaging.Target(namespace="baseapi", version="1.1")

    def __init__(self, *, nova_protocol: bool, nova_mode: bool) -> None:
        self._nova_protocol, self._nova_mode = nova_protocol, nova_mode

    def ping(self, _context: object, arg: object) -> object:
        if arg == _PROBE and not self._nova_mode:
            return {"service": _STANDALONE_SERVICE, "arg": arg}
        if not self._nova_protocol:
            raise_to_caller(oslo_messaging.NoSuchMethod("ping"))
        return {"service": "scheduler", "arg": arg}

    def get_backdoor_port(self, _context: object) -> None:
        """Return None, because shardsched has no eventlet backdoor."""


def require_no_nova_on_topic(transport: Any, topic: str) -> None:
    """Raise InvalidInput if nova-scheduler, or a router in Nova mode, consumes from the topic's queue."""
    # A probe would time out if the queue had no consumer.
    if not (probe_count := min(_PROBES_PER_CONSUMER * count_consumers(transport, topic), _MAX_PROBES)):
        return
    # Nova's default exchange is probed too. A queue's name does not include the exchange, so a router with another
    # control_exchange would still share the queue.
    exchanges = {transport.conf.control_exchange, protocol.EXCHANGE}
    with ThreadPoolExecutor(16) as pool:
        exchange_of_each_probe = sorted([*exchanges] * probe_count)
        services = set(pool.map(lambda exchange: _probe(transport, topic, exchange), exchange_of_each_probe))
    if services - {_STANDALONE_SERVICE, None}:
        raise InvalidInput(
            f"a nova-scheduler, or shardsched in Nova mode, answers on the topic {topic}, and this router would take "
            "a share of that cloud's requests. To serve the cloud, pass its nova.conf with --config-file; "
            "for a trial, use another virtual host or [router] topic"
        )


def _probe(transport: Any, topic: str, exchange: str) -> str | None:
    """Ping one consumer of the topic. Return the name of the service that answered, or None if none did."""
    target = oslo_messaging.Target(exchange=exchange, topic=topic, namespace="baseapi", version="1.0")
    options = oslo_messaging.TransportOptions(at_least_once=True)
    client = oslo_messaging.get_rpc_client(transport, target, timeout=_PROBE_TIMEOUT_SECONDS, transport_options=options)
    try:
        return str(client.call({}, "ping", arg=_PROBE)["service"])
    except (oslo_messaging.MessagingException, oslo_messaging.MessageUndeliverable):
        return None
