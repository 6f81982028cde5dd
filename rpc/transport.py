"""Opens oslo.messaging transports, and translates the library's exceptions into ours."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import oslo_messaging
from amqp.exceptions import AMQPError
from kombu.exceptions import KombuError
from oslo_config import cfg
from oslo_messaging._drivers.impl_rabbit import RabbitDriver

from shardsched.model.errors import InvalidInput, SchedulerError, Unreachable, quoted
from shardsched.rpc.rabbit_connection import RabbitConnection

# By default oslo.messaging retries a send for ever, and a call's timeout starts only after the send has succeeded.
SEND_RETRIES = 2
# By default the pause between reconnections grows to 30 s, so a service could recover that long after the broker.
_MAX_RECONNECT_PAUSE_SECONDS = 2


def open_transport(conf: cfg.ConfigOpts, url: str | None = None, *, for_notifications: bool = False) -> Any:
    get_transport = oslo_messaging.get_notification_transport if for_notifications else oslo_messaging.get_rpc_transport
    try:
        transport = get_transport(conf, url=url)
    except (oslo_messaging.InvalidTransportURL, oslo_messaging.DriverLoadFailure) as error:
        if type(cause := getattr(error, "ex", None)) is RuntimeError:
            raise InvalidInput(f"[oslo_messaging_rabbit]: {cause}") from None
        # The library's message is dropped because it may contain the password.
        raise InvalidInput("transport_url is not a broker's URL, such as rabbit://USER:PASSWORD@HOST:5672/") from None
    except cfg.NoSuchOptError as error:
        name = quoted(error.opt_name)
        raise InvalidInput(f"transport_url sets {name}, which is not an option of [oslo_messaging_rabbit]") from None
    except ValueError:
        raise InvalidInput("transport_url has an invalid port, or an invalid value of an option after `?`") from None
    if isinstance(transport._driver, RabbitDriver):
        transport._driver._connection_pool.connection_cls = RabbitConnection
    if "oslo_messaging_rabbit" in conf and "rabbit_interval_max" in conf.oslo_messaging_rabbit:
        conf.set_default("rabbit_interval_max", _MAX_RECONNECT_PAUSE_SECONDS, "oslo_messaging_rabbit")
    return transport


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
        hint = "; use the same queue options as the services" if "PRECONDITION_FAILED" in str(error) else ""
        raise Unreachable(f"cannot reach the broker: {error}{hint}") from None
