"""Checks that the broker accepts our connection and our queue flags.

If the broker refused either of them, oslo.messaging would retry for ever.
"""

import re
import ssl
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Final, NamedTuple

import oslo_messaging
from amqp import exceptions
from oslo_config import cfg
from oslo_messaging._drivers import common

from shardsched.model.errors import InvalidInput, SchedulerError, Unreachable, quoted
from shardsched.rpc import transient_queues
from shardsched.rpc.rabbit_connection import RabbitConnection
from shardsched.rpc.transport import open_transport

_SECTION: Final = "oslo_messaging_rabbit"
_TIMEOUT_SECONDS: Final = 10
# OpenSSL's error codes for a certificate that does not match the host name or the IP address.
_NAME_MISMATCHES: Final = (62, 64)
# RabbitMQ's error when a queue or an exchange is declared again with a different flag.
_MISMATCH: Final = re.compile(
    r"inequivalent arg '(?P<flag>[^']+)' for (?P<kind>\w+) '(?P<name>[^']+)'"
    r".* current is (?:none|[^']*'(?P<value>[^']*)')"
)
# Maps each queue argument that is a limit to the oslo.messaging option that sets the argument.
_OPTION_OF_LIMIT: Final = {
    "x-delivery-limit": "rabbit_quorum_delivery_limit",
    "x-max-in-memory-length": "rabbit_quorum_max_memory_length",
    "x-max-in-memory-bytes": "rabbit_quorum_max_memory_bytes",
    "x-max-age": "rabbit_transient_queues_ttl",
}


class _FlagMismatch(NamedTuple):
    """A flag whose value on an existing queue or exchange differs from the value that we would declare."""

    flag: str
    kind: str  # "queue" or "exchange".
    name: str  # The name of the queue or exchange.
    value: str | None  # The broker's value.


class _OfflineConnection(RabbitConnection):
    """Works out the connection's parameters and the queues' flags as oslo.messaging would, but contacts no broker."""

    def ensure_connection(self) -> None:
        self.declared_consumers: list[Any] = []

    def declare_consumer(self, consumer: Any) -> None:
        self.declared_consumers.append(consumer)


def check_broker(conf: cfg.ConfigOpts, topic: str, private_topics: Sequence[str]) -> None:
    """Check that the broker accepts our connection and queue flags. The check leaves no change on the broker.

    Other services, such as nova-scheduler, may share the queue of `topic`. Only our services declare the queues of
    `private_topics`. Raises Unreachable, or InvalidInput that names the options to change.
    """
    # Opening a transport registers and validates the driver's options, but makes no connection.
    open_transport(conf).cleanup()
    url = oslo_messaging.TransportURL.parse(conf)
    if url.transport not in ("rabbit", "kombu"):
        return
    with _connect_to_any(conf, url) as broker:
        _check_shared_flags(broker, conf, url, topic)
        offline = _offline_connection(conf, url, {})
        if not (offline.durable and offline.rabbit_transient_quorum_queue):
            transient_queues.require_permitted(broker)
        for private_topic in private_topics:
            offline.declare_topic_consumer(conf.control_exchange, private_topic)
        if mismatch := _first_mismatch(broker, offline.declared_consumers):
            # rabbitmqctl has no command that deletes an exchange.
            command = "rabbitmqctl delete_queue" if mismatch.kind == "queue" else "rabbitmqadmin"
            raise InvalidInput(
                f"the broker's {mismatch.kind} {quoted(mismatch.name)} was declared with a different {mismatch.flag}; "
                f"stop its consumers and delete it with `{command}`, or restore the earlier options in [{_SECTION}]"
            )


def _offline_connection(conf: cfg.ConfigOpts, url: Any, overrides: Mapping[str, str]) -> _OfflineConnection:
    # A parameter of the URL overrides the option of the same name.
    url = oslo_messaging.TransportURL(conf, url.transport, url.virtual_host, list(url.hosts), url.query | overrides)
    try:
        return _OfflineConnection(common.ConfigOptsProxy(conf, url, _SECTION), url, common.PURPOSE_LISTEN)
    except RuntimeError as error:
        raise InvalidInput(f"[{_SECTION}]: {error}") from None


@contextmanager
def _connect_to_any(conf: cfg.ConfigOpts, url: Any) -> Iterator[Any]:
    """Yield an amqp connection to the first of the URL's hosts that accepts one."""
    failures: list[SchedulerError] = []
    # Each attempt gets a URL with just one host. A URL without hosts gets one attempt, at the default address.
    for hosts in [[host] for host in url.hosts] or [[]]:
        offline = _offline_connection(
            conf, oslo_messaging.TransportURL(conf, url.transport, url.virtual_host, hosts, url.query), {}
        )
        _require_tls_files(offline)
        client = offline.connection
        client.connect_timeout = _TIMEOUT_SECONDS
        client.transport_options |= {"read_timeout": _TIMEOUT_SECONDS, "write_timeout": _TIMEOUT_SECONDS}
        try:
            broker = client.transport.establish_connection()
        except (exceptions.AMQPError, OSError) as error:
            failures.append(_describe_failure(error, f"{client.hostname}:{client.port}", client.virtual_host))
            continue
        try:
            with broker:
                yield broker
        except (exceptions.AMQPError, OSError) as error:
            raise Unreachable(f"cannot check the broker's queues: {error}") from None
        return
    raise next((failure for failure in failures if isinstance(failure, InvalidInput)), failures[0])


def _require_tls_files(offline: _OfflineConnection) -> None:
    for option in ("ssl_ca_file", "ssl_cert_file", "ssl_key_file") if offline.ssl else ():
        if path := getattr(offline, option):
            try:
                with open(path, "rb"):  # noqa: PTH123
                    pass
            except OSError as error:
                cause = f"cannot read {quoted(path)} ({error.strerror})"
                raise InvalidInput(f"[{_SECTION}] {option}: {cause}; give shardsched's user access to it") from None


def _describe_failure(error: Exception, address: str, virtual_host: str) -> SchedulerError:
    if isinstance(error, ssl.SSLCertVerificationError):
        if error.verify_code in _NAME_MISMATCHES:
            return InvalidInput(
                f"the certificate of the broker {address} is for a different name; use that name in transport_url, or "
                f"set [{_SECTION}] ssl_enforce_hostname_verification = false to accept any name, as older Nova does"
            )
        cause = f"the certificate of the broker {address} is not trusted ({error.verify_message})"
        return InvalidInput(f"{cause}; check [{_SECTION}] ssl_ca_file")
    if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError):
        return InvalidInput(f"TLS to the broker {address} failed ({error.reason}); check its port and the ssl options")
    if isinstance(error, exceptions.AccessRefused):
        return InvalidInput(f"the broker {address} refuses the user or the password in transport_url")
    if isinstance(error, exceptions.NotAllowed):
        return InvalidInput(f"the broker {address} has no virtual host {quoted(virtual_host)} that this user may open")
    return Unreachable(f"cannot reach the broker {address}: {error}")


def _check_shared_flags(broker: Any, conf: cfg.ConfigOpts, url: Any, topic: str) -> None:
    """Raise InvalidInput if the shared queue or its exchange has other flags than we would declare.

    The broker names only one differing flag at a time. To find the next one, the loop corrects that flag and retries.
    """
    changes: dict[str, str] = {}  # The corrected options so far, with their new values.
    reported = None  # The first mismatch, which the error message names.
    while True:
        offline = _offline_connection(conf, url, changes)
        try:
            offline.declare_topic_consumer(conf.control_exchange, topic)
            offline.declare_fanout_consumer(topic, None)
        except RuntimeError as error:
            raise InvalidInput(f"[{_SECTION}]: {error}") from None
        mismatch = _first_mismatch(broker, offline.declared_consumers)
        reported = reported or mismatch
        # Stop when the flags match. Also stop when the corrections add no new option to `changes`. In that case, either
        # no option sets the flag, or the options that set it were already corrected for an earlier mismatch.
        if not mismatch or not (corrections := _corrections(mismatch, topic)).keys() - changes.keys():
            break
        changes |= corrections
    if not reported:
        return
    current = common.ConfigOptsProxy(conf, url, _SECTION)[_SECTION]
    if changes.get("rabbit_quorum_queue") == "true":
        # A quorum queue is durable without this option.
        changes.pop("amqp_durable_queues", None)
    needed = {name: value for name, value in changes.items() if str(current[name]).lower() != value}
    advice = f"use the same [{_SECTION}] options as the services that declared it"
    if not mismatch:
        place = "transport_url, which overrides the file" if needed.keys() & url.query.keys() else f"[{_SECTION}]"
        advice = f"set {' and '.join(f'{name} = {value}' for name, value in needed.items())} in {place}"
    subject = f"the broker's {reported.kind} {quoted(reported.name)}"
    raise InvalidInput(f"{subject} has a different {reported.flag} flag; {advice}")


def _corrections(mismatch: _FlagMismatch, topic: str) -> dict[str, str]:
    """Return the option values that would make our flag match the broker's, or nothing if no option sets that flag."""
    value = mismatch.value
    if mismatch.flag in _OPTION_OF_LIMIT:
        return {_OPTION_OF_LIMIT[mismatch.flag]: (value or "0").removesuffix("s")}
    if mismatch.name == f"{topic}_fanout":
        if mismatch.flag != "durable":
            return {}
        return {"rabbit_transient_quorum_queue": str(value)} | (
            {} if value == "true" else {"rabbit_stream_fanout": "false"}
        )
    match mismatch.flag, value:
        case "auto_delete", _:
            return {"amqp_auto_delete": str(value)}
        case "durable", "true":
            return {"amqp_durable_queues": "true"}
        case "durable", _:
            return {"amqp_durable_queues": "false", "rabbit_quorum_queue": "false"}
        case "x-queue-type", "quorum":
            return {"rabbit_quorum_queue": "true", "rabbit_ha_queues": "false"}
        case "x-queue-type", _:
            return {"rabbit_quorum_queue": "false"}
    return {}


def _first_mismatch(broker: Any, consumers: Sequence[Any]) -> _FlagMismatch | None:
    for consumer in consumers:
        mismatch = _redeclare_with_flags(broker, consumer, consumer.durable, consumer.exchange_auto_delete)
        if not mismatch:
            continue
        # After a mismatch in `durable`, oslo.messaging declares the queue and the exchange again as transient. Only a
        # classic queue, which has no "x-queue-type", can be transient.
        may_fall_back = mismatch.flag == "durable" and "x-queue-type" not in consumer.queue_arguments
        if not may_fall_back or _redeclare_with_flags(
            broker, consumer, durable=False, exchange_auto_delete=consumer.queue_auto_delete
        ):
            return mismatch
    return None


def _redeclare_with_flags(
    broker: Any, consumer: Any, durable: bool, exchange_auto_delete: bool
) -> _FlagMismatch | None:
    def declare_queue(channel: Any, passive: bool) -> None:
        flags = {"durable": durable, "auto_delete": consumer.queue_auto_delete, "arguments": consumer.queue_arguments}
        channel.queue_declare(consumer.queue_name, passive, **flags)

    def declare_exchange(channel: Any, passive: bool) -> None:
        channel.exchange_declare(consumer.exchange_name, consumer.type, passive, durable, exchange_auto_delete)

    return _redeclare(broker, declare_queue) or _redeclare(broker, declare_exchange)


def _redeclare(broker: Any, declare: Callable[[Any, bool], None]) -> _FlagMismatch | None:
    """If a queue or an exchange exists, declare it again. The broker then compares the flags and changes nothing.

    `declare` takes a channel and AMQP's `passive` flag. A passive declaration only checks for existence.
    """
    with broker.channel() as channel:
        try:
            declare(channel, True)
            declare(channel, False)
        except exceptions.NotFound:
            return None
        except exceptions.AccessRefused as error:
            raise InvalidInput(f"the user in transport_url lacks a permission: {error.reply_text}") from None
        except exceptions.PreconditionFailed as error:
            if not (details := _MISMATCH.search(error.reply_text)):
                raise InvalidInput(f"the broker refuses the flags in [{_SECTION}]: {error.reply_text}") from None
            return _FlagMismatch(**details.groupdict())
    return None
