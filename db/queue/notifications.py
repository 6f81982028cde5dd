"""Notifications, written in the transaction that they tell of and sent later, so that none is lost or made up."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import sqlalchemy as sa

from shardsched.db.documents import encode
from shardsched.db.schema import notices
from shardsched.db.sql.database import Database
from shardsched.model.queue.tickets import Ticket

_ROWS_AT_ONCE = 20

Send = Callable[[str, dict[str, Any]], None]


def post(connection: sa.Connection, told: Iterable[Ticket], event: str | None = None) -> None:
    """By default the event is named after each ticket's status."""
    if events := [(event or f"request.{ticket.status.value}", ticket) for ticket in told]:
        connection.execute(notices.insert(), {"events": encode(events)})


def deliver(database: Database, send: Send) -> int:
    """Send the oldest, and say how many. Whatever `send` raises leaves the rest for another time."""
    oldest = sa.select(notices).order_by(notices.c.id).limit(_ROWS_AT_ONCE)
    sent: list[int] = []
    try:
        for row in database.read(lambda connection: connection.execute(oldest).all()):
            for event, payload in msgspec.json.decode(row.events):
                send(event, payload)
            sent.append(row.id)
    finally:
        if sent:
            database.write(lambda connection: connection.execute(notices.delete().where(notices.c.id.in_(sent))))
    return len(sent)
