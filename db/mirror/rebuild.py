"""Detects that a mirror's database was emptied or restored from a backup, and replaces its tables with new ones.

The mirror is shardsched's copy of Nova's state. A restored mirror is rebuilt rather than repaired, because services
may have written to some of its tables while other tables were still being restored.
"""

from typing import NamedTuple

import sqlalchemy as sa

from shardsched.db import schema
from shardsched.db.migrations import migrate
from shardsched.db.schema import fleet, mirror, nodes, shards
from shardsched.db.sql.database import Database
from shardsched.db.sql.dialects import read_clock
from shardsched.model.errors import InvalidInput

_TABLES = frozenset((*schema.metadata.tables, schema.VERSION_TABLE))
_PASSES = sa.select(mirror.c.begun, mirror.c.finished).where(sa.exists(fleet.select()))


class MirrorLoss(NamedTuple):
    """The evidence that the mirror's database was emptied or restored."""

    cause: str
    # For each existing table, whether it has rows. This changes while a backup is being restored, so the caller can
    # compare two results of `check_for_loss` to notice a restore that is still running.
    has_rows: dict[str, bool]


class MirrorRebuilder:
    """Remembers the newest sync pass that it has seen, in order to detect a restored database.

    If the database's latest pass is older than the remembered one, the database has been restored from a backup.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._newest_passes = (0, 0)  # The numbers of the last pass that began and of the last pass that finished.

    def check_for_loss(self) -> MirrorLoss | None:
        def find(connection: sa.Connection) -> MirrorLoss | None:
            if not (cause := self._describe_loss(connection)):
                return None
            return MirrorLoss(cause, {name: _has_rows(connection, name) for name in _existing_tables(connection)})

        return self._database.read(find)

    def rebuild(self) -> bool:
        """Replace the tables with empty ones. Return False if another process has already done so."""

        def is_still_lost(connection: sa.Connection) -> bool:
            if not self._describe_loss(connection):
                return False
            # Every node of a mirror is in a cell, so a node without one did not come from Nova.
            native_nodes = sa.select(nodes.c.id).where(nodes.c.cell == "").limit(1)
            if nodes.name in _existing_tables(connection) and connection.execute(native_nodes).first():
                cause = f"the database {self._database.location} now has hosts that are not Nova's"
                raise InvalidInput(f"{cause}, so it is not rebuilt; give Nova mode a database of its own")
            return True

        return migrate.recreate_if(self._database, is_still_lost)

    def advance_versions(self) -> None:
        """Advance the fleet's version and the pass number past any value that they had before a restore or rebuild."""
        self._advance_to_clock(fleet.c.version, mirror.c.begun)

    def reload_workers(self) -> None:
        """Leave a gap in the changelog's sequence numbers, which makes every worker read its whole shard again."""
        self._advance_to_clock(shards.c.seq)

    def _advance_to_clock(self, *counters: sa.Column[int]) -> None:
        def advance(connection: sa.Connection) -> None:
            # No counter is incremented a million times a second, so the time in microseconds is higher than any counter
            # has ever been.
            microseconds = int(read_clock(connection) * 1e6)
            for counter in counters:
                connection.execute(counter.table.update().where(counter < microseconds).values({counter: microseconds}))

        self._database.write(advance)

    def _describe_loss(self, connection: sa.Connection) -> str | None:
        """Return the evidence that the database was emptied or restored. If there is none, remember the newest pass."""
        if missing := _TABLES - _existing_tables(connection):
            return "its tables are gone" if missing == _TABLES else f"it lacks the tables {', '.join(sorted(missing))}"
        if (row := connection.execute(_PASSES).first()) is None:
            return "its rows are gone"
        # Tables in which no pass has begun are new, and need only be filled.
        has_lost_passes = row.begun > 0 and (row.begun, row.finished) < self._newest_passes
        # If a restore lowers both numbers while a pass is running, `finished` exceeds `begun` once that pass ends.
        if has_lost_passes or row.finished > row.begun:
            return "it has gone back to an earlier state"
        self._newest_passes = (row.begun, row.finished)
        return None


def _existing_tables(connection: sa.Connection) -> frozenset[str]:
    return _TABLES.intersection(sa.inspect(connection).get_table_names())


def _has_rows(connection: sa.Connection, table: str) -> bool:
    return connection.execute(sa.select(1).select_from(sa.table(table)).limit(1)).first() is not None
