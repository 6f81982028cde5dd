"""Opens oslo.messaging transports, and translates the library's exceptions into ours."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points
from typing import Any

import oslo_messaging
from amqp.exceptions import AMQPError
from kombu.exceptions import KombuError
from oslo_config import cfg
from oslo_messaging._drivers.impl_rabbit import RabbitDriver

from shardsched.model.errors import InvalidInput, SchedulerError, Unreachable, quoted
from shardsched.model.text.urls import validate_transport_url
from shardsched.rpc.rabbit_connection import RabbitConnection

# By default oslo.messaging retries a send for ever, and a call's timeout starts only after the send has succeeded.
SEND_RETRIES = 2
# By default the pause between reconnections grows to 30 s, so a service could stay down for 30 s after the broker is
# back.
_MAX_RECONNECT_PAUSE_SECONDS = 2
# A silent connection is replaced after twice this timeout. With the library's default, that would take two minutes.
_HEARTBEAT_TIMEOUT_SECONDS = 8
# Matches the broker's error for a message that is too large. oslo.messaging passes on only the error's text.
_SIZE_REFUSAL = re.compile(r"message size (\d+) is larger than (?:configured )?max size (\d+)")


def open_transport(conf: cfg.ConfigOpts, url: str | None = None) -> Any:
    return _open(functools.partial(oslo_messaging.get_rpc_transport, url=url), conf, "transport_url")


def open_notification_transport(conf: cfg.ConfigOpts) -> Any:
    """Open the transport for notifications, without connecting. Raise InvalidInput if its URL cannot be used."""
    option = "transport_url"
    if url := getattr(getattr(conf, "oslo_messaging_notifications", None), "transport_url", None):
        option = "[oslo_messaging_notifications] transport_url"
        # This URL is not validated when the configuration is loaded, because a mistake in it must not stop a service.
        try:
            validate_transport_url(url, tuple(sorted(entry_points(group="oslo.messaging.drivers").names)))
        except ValueError as error:
            raise InvalidInput(f"{option}: {error}") from None
    return _open(oslo_messaging.get_notification_transport, conf, option)


def _open(get_transport: Callable[[cfg.ConfigOpts], Any], conf: cfg.ConfigOpts, option: str) -> Any:
    """Open a transport. `option` is the name of the URL's option, for error messages."""
    try:
        transport = get_transport(conf)
    except (oslo_messaging.InvalidTransportURL, oslo_messaging.DriverLoadFailure) as error:
        # The RabbitMQ driver raises a plain RuntimeError if its options conflict.
        if type(cause := getattr(error, "ex", None)) is RuntimeError:
            raise InvalidInput(f"[oslo_messaging_rabbit]: {cause}") from None
        # The library's message is dropped because it may contain the password.
        raise InvalidInput(f"{option} must be a broker's URL, such as rabbit://USER:PASSWORD@HOST:5672/") from None
    except ImportError as error:
        cause = f"{option} needs the Python package {error.name}, which cannot be imported"
        raise InvalidInput(f"{cause}; install it in shardsched's environment") from None
    except cfg.NoSuchOptError as error:
        section = f"[{error.group.name}]" if error.group else "its driver"
        raise InvalidInput(f"{option} sets {quoted(error.opt_name)}, which is not an option of {section}") from None
    except ValueError:
        raise InvalidInput(f"{option} has an invalid port, or an invalid value of an option after `?`") from None
    if isinstance(transport._driver, RabbitDriver):
        transport._driver._connection_pool.connection_cls = RabbitConnection
    if "oslo_messaging_rabbit" in conf and "rabbit_interval_max" in conf.oslo_messaging_rabbit:
        conf.set_default("rabbit_interval_max", _MAX_RECONNECT_PAUSE_SECONDS, "oslo_messaging_rabbit")
        conf.set_default("heartbeat_timeout_threshold", _HEARTBEAT_TIMEOUT_SECONDS, "oslo_messaging_rabbit")
    return transport


def describe_size_refusal(error: Exception) -> str | None:
    """Return an explanation if the error says that the broker refused a message as too large, and otherwise None."""
    if not (sizes := _SIZE_REFUSAL.search(str(error))):
        return None
    return f"the broker refused a message of {int(sizes[1]):,} bytes, because its max_message_size is {int(sizes[2]):,}"


@contextmanager
def translate_errors(callee: str) -> Iterator[None]:
    """Raise Unreachable or SchedulerError for a failed call. `callee` names the service in the message."""
    try:
        yield
    except oslo_messaging.MessagingTimeout:
        raise Unreachable(f"no {callee} answered in time") from None
    except oslo_messaging.MessageUndeliverable:
        raise Unreachable(f"no {callee} is listening; start one, or check control_exchange") from None
    except oslo_messaging.RemoteError as error:
        raise SchedulerError(f"the {callee} failed: {error.exc_type}: {error.value}") from None
    except (oslo_messaging.MessagingException, KombuError, AMQPError, OSError) as error:
        if refusal := describe_size_refusal(error):
            # This is not Unreachable, because the broker would refuse the message again.
            raise InvalidInput(refusal) from None
        hint = "; use the same queue options as the services" if "PRECONDITION_FAILED" in str(error) else ""
        raise Unreachable(f"cannot reach the broker: {error}{hint}") from None
