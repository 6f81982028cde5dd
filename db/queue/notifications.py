"""Stores the queue's notifications, and sends them later.

A notification is stored in the same transaction as the change that it reports. It is therefore sent only if the change
is committed.
"""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import sqlalchemy as sa

from shardsched.db.documents import encode
from shardsched.db.schema import notices
from shardsched.db.sql.database import Database
from shardsched.db.sql.pipeline import pipelined
from shardsched.db.sql.prepared import PreparedStatement
from shardsched.model.queue.tickets import Ticket

_ROWS_PER_DELIVERY = 20

_INSERT = PreparedStatement(notices.insert().inline().values(events=sa.bindparam("events")))

Send = Callable[[str, dict[str, Any]], None]


def post(connection: sa.Connection, tickets: Iterable[Ticket], event: str | None = None) -> None:
    """Store a notification for each ticket. By default the event is named after the ticket's status."""
    if events := [(event or f"request.{ticket.status.value}", ticket) for ticket in tickets]:
        # The pipeline is used for its SQL quoting, which is much faster than the driver's on a large JSON text.
        with pipelined(connection) as pipeline:
            pipeline.run(_INSERT.bind(pipeline.dialect, events=encode(events)))


def deliver(database: Database, send: Send) -> int:
    """Send the oldest notifications, and return how many rows were sent. One row can have several notifications.

    If `send` raises, the rows that were not sent completely stay stored.
    """
    oldest = sa.select(notices).order_by(notices.c.id).limit(_ROWS_PER_DELIVERY)
    sent: list[int] = []
    try:
        for row in database.read(lambda connection: connection.execute(oldest).all()):
            for event, payload in msgspec.json.decode(row.events):
                send(event, payload)
            sent.append(row.id)
    finally:
        if sent:
            database.execute(notices.delete().where(notices.c.id.in_(sent)))
    return len(sent)
