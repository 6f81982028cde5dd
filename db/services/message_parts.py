"""Stores the numbered parts of RPC messages that are too large for the broker.

Every router and worker can read the parts. A `token` is the id that all the parts of one message share.
"""

from typing import Final

import sqlalchemy as sa

from shardsched.db.schema import message_parts
from shardsched.db.sql.database import Database
from shardsched.db.sql.dialects import Now, read_clock, upsert
from shardsched.model.errors import SchedulerError

# A part is not deleted when it is read, because the call may be sent again.
RETENTION_SECONDS: Final = 600


class MessageParts:
    def __init__(self, database: Database) -> None:
        self._database = database

    def put_part(self, token: str, number: int, text: str) -> None:
        def store(connection: sa.Connection) -> None:
            row = {"token": token, "number": number, "text": text, "stored_at": read_clock(connection)}
            upsert(connection, message_parts, [row], {"stored_at": Now()})

        self._database.write(store)

    def get_part(self, token: str, number: int) -> str:
        query = sa.select(message_parts.c.text).where(message_parts.c.token == token, message_parts.c.number == number)
        text: str | None = self._database.read(lambda connection: connection.scalar(query))
        if text is None:
            raise SchedulerError("a part of a large message has expired or was never stored; repeat the call")
        return text


def delete_old(database: Database, now: float) -> None:
    database.execute(message_parts.delete().where(message_parts.c.stored_at < now - RETENTION_SECONDS))
