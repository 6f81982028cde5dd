"""Inspects the broker's queues, which oslo.messaging has no public API for."""

from typing import Any

from amqp.exceptions import NotFound

from shardsched.rpc.transport import translate_errors


def count_consumers(transport: Any, queue: str) -> int:
    """Return how many consumers a queue has, or 0 if it does not exist. Raises Unreachable."""
    if not hasattr(transport._driver, "_get_connection"):  # The driver is not an AMQP driver, so it has no queues.
        return 0
    counts: list[int] = []  # `ensure` returns nothing, so `count` leaves its result here.

    def count() -> None:
        # If the queue is missing, the broker closes the channel. So use a new channel, not the pooled connection's own.
        with connection.connection.channel() as channel:
            try:
                counts.append(channel.queue_declare(queue, passive=True).consumer_count)
            except NotFound:
                counts.append(0)

    with translate_errors("broker"), transport._driver._get_connection() as pooled:
        connection = pooled.connection
        with connection._connection_lock:
            connection.ensure(count, retry=1)
    return counts[-1]
