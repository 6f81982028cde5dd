"""A temporary copy of the ledger (the scheduler's database) in an SQLite file, for planning and simulation."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Final

import sqlalchemy as sa

from shardsched.db import schema
from shardsched.db.claims import records
from shardsched.db.documents import encode
from shardsched.db.inventory import updates
from shardsched.db.mirror.nodes import put_numa_reports
from shardsched.db.nodes import node_locks
from shardsched.db.reporting import placed_instances
from shardsched.db.sql.database import Database, rows_among
from shardsched.db.sql.dialects import read_clock
from shardsched.model.hosts.fleet import PlacedInstance
from shardsched.model.numa.guest import HostNumaReport, as_text
from shardsched.model.providers import Provider

# These tables describe the processes and calls of the real deployment, which the copy does not have.
_TABLES_NOT_COPIED: Final = (
    "cancelled_calls",
    "changes",
    "history",
    "message_parts",
    "moves",
    "notices",
    "processes",
    "releases",
    "shards",
    "workers",
)
_ROWS_PER_CHUNK: Final = 10_000
_JULIAN_DAY_OF_1970: Final = 2440587.5


class ScratchDatabase(Database):
    """A non-durable database whose clock is fixed at `frozen_time`, so that nothing expires in a simulation."""

    def __init__(self, path: Path, frozen_time: float) -> None:
        self.frozen_time = frozen_time
        super().__init__(sa.URL.create("sqlite", database=str(path)).render_as_string())

    def add_hardware(
        self, hosts: Sequence[str], children: Sequence[Provider], report_for: Callable[[Sequence[str]], HostNumaReport]
    ) -> None:
        """Give each host a copy of the nested providers in `children`, and a NUMA report.

        `report_for` builds one host's report from the uuids of that host's nested providers.
        """

        def write(connection: sa.Connection) -> None:
            version, nodes = updates.lock_inventory(connection), schema.nodes
            edits: dict[int, dict[str, object]] = {}
            reports = {}
            for (node_id,) in rows_among(connection, sa.select(nodes.c.id), nodes.c.host, hosts):
                uuids = [f"{node_id}.{position}" for position in range(len(children))]
                edits[node_id] = {"children": encode(children), "child_uuids": encode(uuids)}
                reports[node_id] = as_text(report_for(uuids))
            updates.publish_edits(connection, version, edits, ())
            put_numa_reports(connection, reports)

        self.write(write)

    def free_nominations(self) -> None:
        """Free all the capacity that is set aside for queued requests."""

        def write(connection: sa.Connection) -> None:
            locked = node_locks.lock(connection, connection.scalars(sa.select(schema.reservations.c.node_id)))
            for node in locked.values():
                node.usage.nominated = {}
            node_locks.write_usage(connection, {node_id: node.usage for node_id, node in locked.items()})
            connection.execute(schema.reservations.delete())
            records.log_changes(connection, locked, locked.keys())

        self.write(write)

    def list_instances(self) -> list[PlacedInstance]:
        return self.snapshot(lambda connection: list(placed_instances.read_after_moves(connection)))

    def _create_engine(self, isolation: str, idle_seconds: int, sqlite_begin: str | None) -> sa.Engine:
        engine = super()._create_engine(isolation, idle_seconds, sqlite_begin)

        @sa.event.listens_for(engine, "connect")
        def prepare(connection: Any, _record: object) -> None:
            connection.execute("PRAGMA synchronous = OFF")
            # SQLite's clock is read through `julianday` (see `dialects.Now`), so this replacement stops the clock.
            connection.create_function("julianday", 1, lambda _now: self.frozen_time / 86_400 + _JULIAN_DAY_OF_1970)

        return engine


def copy(source: Database, path: Path) -> float:
    """Copy a snapshot of the ledger to a new file, and return the snapshot's time. The source is only read."""
    target = ScratchDatabase(path, frozen_time=0)

    def fill(reader: sa.Connection, writer: sa.Connection) -> float:
        schema.metadata.drop_all(writer)
        schema.metadata.create_all(writer)
        # The table `releases` lists released instances, only so that a delayed duplicate of a request cannot place them
        # again. No duplicate ever reaches the copy, so this trigger discards the table's new rows.
        writer.exec_driver_sql("CREATE TRIGGER forget BEFORE INSERT ON releases BEGIN SELECT RAISE(IGNORE); END")
        for table in schema.metadata.sorted_tables:
            if table.name not in _TABLES_NOT_COPIED:
                query = sa.select(table).order_by(*table.primary_key).execution_options(yield_per=_ROWS_PER_CHUNK)
                # Passing tuples straight to the driver is much faster. It is safe, because no column needs
                # SQLAlchemy's type conversion.
                insert = str(table.insert().compile(writer))
                with reader.execute(query) as rows:
                    for chunk in rows.partitions():
                        writer.exec_driver_sql(insert, list(map(tuple, chunk)))
        return read_clock(reader)

    try:
        return source.snapshot(lambda reader: target.write(lambda writer: fill(reader, writer)))
    finally:
        target.close()
