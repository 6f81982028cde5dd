"""Detects a broker that denies transient (non-durable) queues, as RabbitMQ 4.3 does.

Without this check, oslo.messaging would retry the denied declaration for ever.
"""

import secrets
from typing import Any, Final

from amqp.exceptions import InternalError

from shardsched.model.errors import InvalidInput
from shardsched.rpc.transport import SEND_RETRIES

_FEATURE: Final = "transient_nonexcl_queues"
_PROBE_EXPIRY_MILLISECONDS: Final = 1000


def require_permitted(amqp_connection: Any) -> None:
    """Raise InvalidInput if the broker denies transient queues.

    The check declares an empty queue, which the broker deletes after a second.
    """
    # The probe is named like a reply queue, because every account may declare reply queues.
    name, arguments = f"reply_{secrets.token_hex(16)}", {"x-expires": _PROBE_EXPIRY_MILLISECONDS}
    try:
        channel = amqp_connection.channel()
        channel.queue_declare(name, durable=False, auto_delete=False, arguments=arguments)
        channel.close()
    except InternalError as error:
        if _FEATURE not in str(error):
            raise
        raise InvalidInput(
            "the broker denies transient queues; add ?rabbit_quorum_queue=true&rabbit_transient_quorum_queue=true to "
            "the URL of every service and caller, or set these two options in [oslo_messaging_rabbit]"
        ) from None


def require_reply_queue_permitted(transport: Any) -> None:
    """Raise InvalidInput if the broker would deny a caller's reply queue."""
    driver = transport._driver
    if driver._url.transport in ("rabbit", "kombu"):
        with driver._get_connection(retry=SEND_RETRIES) as pooled:
            if not pooled.rabbit_transient_quorum_queue:
                # A denial closes the connection, so probe on a clone to keep the pooled connection open.
                with pooled.connection.connection.clone() as probe:
                    require_permitted(probe.connect())
