"""Reads the servers, migrations and compute nodes that explain Placement's allocations."""

import functools
from collections.abc import Collection, Mapping
from typing import Any, Final, NamedTuple

import msgspec
import sqlalchemy as sa

from shardsched.adapters.nova.databases.nova_databases import NovaDatabases
from shardsched.adapters.nova.databases.schemas import API, CELL
from shardsched.adapters.nova.objects.request_spec import read_spec
from shardsched.adapters.nova.refusals import Refusal
from shardsched.adapters.nova.releases import CloudRelease
from shardsched.adapters.nova.request_spec.resources import build_resource_request
from shardsched.db.sql.database import chunks, rows_among

Amounts = Mapping[str, int]

_ENDED_STATUSES: Final = ("completed", "confirmed", "reverted", "done", "error", "failed", "cancelled")
# An evacuation with one of these statuses may still have an allocation on its source host. When that host's
# nova-compute restarts, it removes the allocation and sets the status to `completed`.
_UNCLEANED_EVACUATION_STATUSES: Final = ("accepted", "pre-migrating", "done")
_BUSY_VM_STATES: Final = ("building", "resized", "deleted")
# These image properties decide how many of a server's vCPUs are PCPU.
_PINNING_KEYS: Final = ("image_hw_cpu_policy", "image_hw_cpu_realtime_mask")
_FLAVORS_PER_QUERY: Final = 1000

_instances = CELL.table("instances").c
_extra = CELL.table("instance_extra").c
_metadata = CELL.table("instance_system_metadata").c
_disks = CELL.table("block_device_mapping").c
_migrations = CELL.table("migrations").c
_nodes = CELL.table("compute_nodes").c
_mappings = API.table("instance_mappings").c
_builds = API.table("build_requests").c


class ServerSize(NamedTuple):
    """The resources that a server's flavor needs. `flavor` is the flavor's name."""

    flavor: str
    resources: Amounts
    # The amounts to use instead of `resources` if the server is pinned and its host reports dedicated CPUs as VCPU.
    legacy_resources: Amounts


class ServerRecord(NamedTuple):
    uuid: str
    name: str
    project: str
    user: str
    host: str | None  # None if the server should have no allocation, because it is offloaded or failed to build.
    node: str | None
    is_deleted: bool
    is_busy: bool  # True during an operation that may change its allocations.
    size: ServerSize | None  # None if its flavor cannot be read.
    image_has_pinning_property: bool  # True if its image has one of the _PINNING_KEYS, with any value.


class MigrationRecord(NamedTuple):
    uuid: str
    server: str  # The server's UUID.
    status: str
    source: tuple[str, str]  # The host and the node.
    is_in_progress: bool
    is_uncleaned_evacuation: bool  # True if the source host may still have the server's allocation.


class ComputeNodeRecord(NamedTuple):
    uuid: str  # This is also the UUID of its root provider.
    host: str
    name: str
    is_deleted: bool
    is_bare_metal: bool


class NovaRecords(NamedTuple):
    servers: dict[str, ServerRecord]
    migrations: dict[str, MigrationRecord]
    nodes: dict[str, ComputeNodeRecord]
    # The servers that are not in a cell yet, or are in a cell that cannot be read.
    unavailable_servers: set[str]
    cell_errors: dict[str, str]  # The error of each unreadable cell, by the cell's name.


class _CellRecords(NamedTuple):
    servers: list[ServerRecord]
    migrations: list[MigrationRecord]
    nodes: list[ComputeNodeRecord]


def read_nova_records(databases: NovaDatabases, consumers: Collection[str]) -> NovaRecords:
    """Read every current record, plus any deleted server or ended migration whose UUID is in `consumers`."""
    # Nova creates a server in its cell before it deletes the build request. Reading the build requests before the
    # cells therefore misses no server.
    being_built = sa.select(_builds.instance_uuid)
    unavailable = set(databases.api.snapshot(lambda connection: connection.scalars(being_built).all()))
    cells, errors = databases.read_cells(functools.partial(_read_cell, consumers=set(consumers)), with_cell0=True)
    if errors:
        mapped = sa.select(_mappings.instance_uuid).where(_mappings.cell_id.in_([cell.id for cell in errors]))
        unavailable.update(databases.api.snapshot(lambda connection: connection.scalars(mapped).all()))
    # A cross-cell resize copies its records to the other cell. Sort the current copy of each record last, because the
    # dicts below keep only the last copy.
    servers = [server for cell in cells.values() for server in cell.servers]
    servers.sort(key=lambda server: not server.is_deleted)
    migrations = [migration for cell in cells.values() for migration in cell.migrations]
    migrations.sort(key=lambda migration: migration.is_in_progress)
    nodes = [node for cell in cells.values() for node in cell.nodes]
    nodes.sort(key=lambda node: not node.is_deleted)
    return NovaRecords(
        {server.uuid: server for server in servers},
        {migration.uuid: migration for migration in migrations},
        {node.uuid: node for node in nodes},
        unavailable,
        {cell.name: error for cell, error in errors.items()},
    )


def _read_cell(connection: sa.Connection, consumers: set[str]) -> _CellRecords:
    servers = _read_servers(connection, consumers)
    migrations = _read_migrations(connection, consumers.difference(server.uuid for server in servers))
    query = sa.select(_nodes.uuid, _nodes.host, _nodes.hypervisor_hostname, _nodes.deleted, _nodes.hypervisor_type)
    nodes = [
        ComputeNodeRecord(uuid, host, name, bool(deleted), hypervisor == "ironic")
        for uuid, host, name, deleted, hypervisor in connection.execute(query.where(_nodes.uuid.is_not(None)))
    ]
    return _CellRecords(servers, migrations, nodes)


def _read_servers(connection: sa.Connection, consumers: set[str]) -> list[ServerRecord]:
    query = sa.select(*_instances)
    rows = list(connection.execute(query.where(_instances.deleted == 0)).all())
    sizes, with_pinning_property = _read_sizes(connection, [row.uuid for row in rows])
    other_consumers = consumers.difference(row.uuid for row in rows)
    rows += rows_among(connection, query.where(_instances.deleted != 0), _instances.uuid, other_consumers)
    return [
        ServerRecord(
            uuid=row.uuid,
            name=row.display_name or "",
            project=row.project_id or "",
            user=row.user_id or "",
            host=None if row.vm_state == "shelved_offloaded" else row.host,
            node=row.node,
            is_deleted=bool(row.deleted),
            # Nova sets `hidden` only for a cross-cell resize.
            is_busy=not row.deleted and bool(row.task_state or row.vm_state in _BUSY_VM_STATES or row.hidden),
            size=sizes.get(row.uuid),
            image_has_pinning_property=row.uuid in with_pinning_property,
        )
        for row in rows
    ]


def _read_sizes(connection: sa.Connection, uuids: list[str]) -> tuple[dict[str, ServerSize | None], Collection[str]]:
    """Return each server's size, and the servers whose image has a property about pinning.

    The server's own copy of its flavor is used, because the stored RequestSpec keeps the new flavor of a failed resize.
    """
    is_root_volume = (_disks.deleted == 0) & (_disks.boot_index == 0) & (_disks.destination_type == "volume")
    volume_backed = set(connection.scalars(sa.select(_disks.instance_uuid).where(is_root_volume)))
    pinning = sa.select(_metadata.instance_uuid, _metadata["key"], _metadata.value)
    properties: dict[str, tuple[tuple[str, str], ...]] = {}
    is_pinning = (_metadata.deleted == 0) & _metadata["key"].in_(_PINNING_KEYS)
    for uuid, key, value in connection.execute(pinning.where(is_pinning)):
        properties[uuid] = (*properties.get(uuid, ()), (key.removeprefix("image_"), value))
    sizes = {}
    for page in chunks(uuids, _FLAVORS_PER_QUERY):
        flavors = sa.select(_extra.instance_uuid, _extra.flavor).where(_extra.instance_uuid.in_(page))
        for uuid, text in connection.execute(flavors):
            sizes[uuid] = _size_of(text or "", properties.get(uuid, ()), is_bfv=uuid in volume_backed)
    return sizes, properties.keys()


@functools.lru_cache(maxsize=4096)
def _size_of(flavors_json: str, image_properties: tuple[tuple[str, str], ...], *, is_bfv: bool) -> ServerSize | None:
    try:
        flavor = msgspec.json.decode(flavors_json, type=dict[str, Any]).get("cur")
        spec = read_spec({"flavor": flavor, "image": {"properties": dict(image_properties)}, "is_bfv": is_bfv})
        # `rebuild=True` accepts a flavor that lacks `group_policy`, which does not affect the amounts.
        current, legacy = (
            build_resource_request(spec, CloudRelease(), use_pcpu=use_pcpu, rebuild=True) for use_pcpu in (True, False)
        )
    except (msgspec.DecodeError, Refusal):
        return None
    return ServerSize(spec.flavor.name or "", current.resources, legacy.resources)


def _read_migrations(connection: sa.Connection, consumers: set[str]) -> list[MigrationRecord]:
    query = sa.select(*_migrations)
    is_open = _migrations.status.not_in(_ENDED_STATUSES) | _migrations.status.in_(_UNCLEANED_EVACUATION_STATUSES)
    is_current = is_open & (_migrations.deleted == 0)
    rows = [*connection.execute(query.where(is_current)), *rows_among(connection, query, _migrations.uuid, consumers)]
    return [
        MigrationRecord(
            uuid=row.uuid or f"number {row.id}",
            server=row.instance_uuid,
            status=row.status,
            source=(row.source_compute, row.source_node),
            is_in_progress=not row.deleted and row.status not in _ENDED_STATUSES,
            is_uncleaned_evacuation=row.migration_type == "evacuation" and row.status in _UNCLEANED_EVACUATION_STATUSES,
        )
        for row in rows
    ]
