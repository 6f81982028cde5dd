"""Lists Nova's servers, and finds them by name or UUID."""

from collections.abc import Collection
from typing import Any, NamedTuple

import sqlalchemy as sa

from shardsched.adapters.nova.databases.nova_databases import NovaDatabases
from shardsched.adapters.nova.databases.schemas import CELL
from shardsched.db.sql.database import rows_among

_INSTANCES = CELL.table("instances")
# During a cross-cell resize an instance exists in both cells, and is hidden in one.
_VISIBLE = sa.select(*(_INSTANCES.c[name] for name in ("uuid", "display_name", "host", "deleted"))).where(
    _INSTANCES.c.hidden.is_not(True)
)


class Server(NamedTuple):
    uuid: str
    name: str
    host: str | None  # None if the server is shelved or was never scheduled.
    cell: str  # The cell's UUID.
    is_deleted: bool = False


class FoundServers(NamedTuple):
    servers: list[Server]
    cell_errors: list[str]  # Why each unreadable cell could not be read.


def list_servers(databases: NovaDatabases) -> FoundServers:
    """Return the servers that are not deleted. Skip cell0, which has the servers that failed to schedule."""
    return _read(databases, _VISIBLE.where(_INSTANCES.c.deleted == 0), None, with_cell0=False)


def with_uuids(databases: NovaDatabases, uuids: Collection[str]) -> FoundServers:
    """Return these servers from any cell, including the deleted servers that Nova has not yet archived."""
    return _read(databases, _VISIBLE, uuids, with_cell0=True)


def matching(databases: NovaDatabases, name_or_uuid: str) -> FoundServers:
    """Return the server with this UUID, or else the servers with this name.

    Deleted servers are returned only if no other server matches.
    """
    uuid = name_or_uuid.lower()
    query = _VISIBLE.where((_INSTANCES.c.uuid == uuid) | (_INSTANCES.c.display_name == name_or_uuid))
    servers, cell_errors = _read(databases, query, None, with_cell0=True)
    # MySQL's comparison ignores case and trailing spaces, so the names are compared again.
    with_uuid = [server for server in servers if server.uuid == uuid]
    servers = with_uuid or [server for server in servers if server.name == name_or_uuid]
    return FoundServers([server for server in servers if not server.is_deleted] or servers, cell_errors)


def _read(
    databases: NovaDatabases, query: sa.Select[Any], uuids: Collection[str] | None, *, with_cell0: bool
) -> FoundServers:
    rows_by_cell, errors = databases.read_cells(
        lambda connection: rows_among(connection, query, _INSTANCES.c.uuid, uuids), with_cell0=with_cell0
    )
    servers: dict[str, Server] = {}
    for cell, rows in rows_by_cell.items():
        for uuid, name, host, deleted in rows:
            # A cross-cell resize leaves a deleted copy of the server in the source cell.
            if not deleted or uuid not in servers:
                servers[uuid] = Server(uuid, name or "", host, cell.uuid, bool(deleted))
    return FoundServers(
        sorted(servers.values(), key=lambda server: (server.host or "", server.uuid)), list(errors.values())
    )
