"""Reads Nova's migrations from the cells' databases.

The compute API also lists migrations, but it needs one call for each status, and silently omits a cell that is down.
"""

import datetime
from collections.abc import Collection
from typing import Any, Final, NamedTuple

import sqlalchemy as sa

from shardsched.adapters.nova.databases.nova_databases import NovaDatabases
from shardsched.adapters.nova.databases.schemas import CELL
from shardsched.db.sql.database import rows_among

ENDED_STATUSES: Final = ("cancelled", "completed", "confirmed", "done", "error", "failed", "reverted")
# A server has one of these task states while it is migrated, resized or evacuated.
MOVING_TASK_STATES: Final = (
    *("migrating", "resize_prep", "resize_migrating", "resize_migrated", "resize_finish", "resize_reverting"),
    *("rebuilding", "rebuild_block_device_mapping", "rebuild_spawning"),
)

_migrations = CELL.table("migrations")
_instances = CELL.table("instances")
_faults = CELL.table("instance_faults")
_actions = CELL.table("instance_actions")
_newer = _migrations.alias("newer")

_COLUMNS: Final = ("id", "uuid", "instance_uuid", "migration_type", "status", "source_compute", "dest_compute")
_MIGRATIONS: Final = (
    sa.select(*(_migrations.c[name] for name in _COLUMNS), _migrations.c.created_at)
    .where(_migrations.c.deleted == 0)
    .order_by(_migrations.c.id)
)
# Nova never ends a migration whose service crashed. Such a row must not count against the concurrency limits for ever,
# so a migration counts only if it is the server's newest, and the server is still being moved.
_IN_PROGRESS: Final = _MIGRATIONS.join(_instances, _instances.c.uuid == _migrations.c.instance_uuid).where(
    _migrations.c.status.not_in(ENDED_STATUSES),
    _instances.c.deleted == 0,
    _instances.c.task_state.in_(MOVING_TASK_STATES),
    ~sa.exists().where(
        _newer.c.deleted == 0, _newer.c.instance_uuid == _migrations.c.instance_uuid, _newer.c.id > _migrations.c.id
    ),
)
_SERVERS: Final = sa.select(_instances.c.uuid, _instances.c.vm_state, _instances.c.task_state).where(
    _instances.c.deleted == 0
)
_FAULTS: Final = sa.select(_faults.c.instance_uuid, _faults.c.created_at, _faults.c.message).order_by(_faults.c.id)
_MOVE_REQUESTS: Final = (
    sa.select(_actions.c.instance_uuid, _actions.c.request_id)
    .where(_actions.c.action.in_(("live-migration", "migrate", "resize", "evacuate")))
    .order_by(_actions.c.id)
)


class Migration(NamedTuple):
    id: int  # Unique only in the cell.
    uuid: str
    instance: str
    kind: str  # "live-migration", "migration" (a cold migration), "resize" or "evacuation".
    status: str
    source: str | None
    destination: str | None  # None until the scheduler has chosen the host.
    created_at: float


class InstanceFault(NamedTuple):
    created_at: float
    message: str


class ServerProgress(NamedTuple):
    """What Nova's database says about a server that is being moved."""

    vm_state: str
    task_state: str | None
    migrations: tuple[Migration, ...] = ()  # All of the server's migrations, oldest first.
    last_fault: InstanceFault | None = None
    last_request_id: str | None = None  # The id of the newest call that asked Nova to move the server.


class MigrationState(NamedTuple):
    in_progress: list[Migration]  # The migrations in progress in the whole cloud, whoever started them.
    servers: dict[str, ServerProgress]  # The servers that were asked for, unless they are deleted.
    cell_errors: dict[str, str]  # The error of each unreadable cell, by the cell's UUID.


def read_migration_state(databases: NovaDatabases, servers: Collection[str]) -> MigrationState:
    def read(connection: sa.Connection) -> tuple[list[Migration], dict[str, ServerProgress]]:
        migrations = list(map(_migration, rows_among(connection, _MIGRATIONS, _migrations.c.instance_uuid, servers)))
        fault_rows = rows_among(connection, _FAULTS, _faults.c.instance_uuid, servers)
        faults = {
            uuid: InstanceFault(_timestamp(created_at), message or "") for uuid, created_at, message in fault_rows
        }
        request_rows = rows_among(connection, _MOVE_REQUESTS, _actions.c.instance_uuid, servers)
        request_ids = {row.instance_uuid: row.request_id for row in request_rows}
        progress = {
            uuid: ServerProgress(
                vm_state,
                task_state,
                tuple(migration for migration in migrations if migration.instance == uuid),
                faults.get(uuid),
                request_ids.get(uuid),
            )
            for uuid, vm_state, task_state in rows_among(connection, _SERVERS, _instances.c.uuid, servers)
        }
        return list(map(_migration, connection.execute(_IN_PROGRESS))), progress

    by_cell, errors = databases.read_cells(read)
    return MigrationState(
        [migration for in_progress, _ in by_cell.values() for migration in in_progress],
        {uuid: server for _, progress in by_cell.values() for uuid, server in progress.items()},
        {cell.uuid: error for cell, error in errors.items()},
    )


def migrations_with_uuids(databases: NovaDatabases, uuids: Collection[str]) -> dict[str, Migration]:
    by_cell, _ = databases.read_cells(lambda connection: rows_among(connection, _MIGRATIONS, _migrations.c.uuid, uuids))
    return {row.uuid: _migration(row) for rows in by_cell.values() for row in rows}


def migrations_since(databases: NovaDatabases, time: float) -> list[Migration]:
    """Return the migrations that were created since `time`, in the cells that can be read."""
    since = datetime.datetime.fromtimestamp(max(time, 0), datetime.UTC).replace(tzinfo=None)
    query = _MIGRATIONS.where(_migrations.c.created_at >= since)
    by_cell, _ = databases.read_cells(lambda connection: connection.execute(query).all())
    return [_migration(row) for rows in by_cell.values() for row in rows]


def _migration(row: Any) -> Migration:
    return Migration._make((*row[:-1], _timestamp(row.created_at)))


def _timestamp(time: datetime.datetime) -> float:
    return time.replace(tzinfo=datetime.UTC).timestamp()
