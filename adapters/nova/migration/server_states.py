"""Reads the states of servers and compute hosts, which decide whether Nova can migrate a server."""

import datetime
from collections.abc import Collection
from typing import Any, Final, NamedTuple

import msgspec
import sqlalchemy as sa

from shardsched.adapters.nova.databases.nova_databases import NovaDatabases
from shardsched.adapters.nova.databases.schemas import CELL
from shardsched.adapters.nova.databases.servers import Server
from shardsched.adapters.nova.objects.request_spec import PciRequest, unwrap
from shardsched.db.sql.database import rows_among

_instances = CELL.table("instances")
_extra = CELL.table("instance_extra")
_networks = CELL.table("instance_info_caches")
_services = CELL.table("services")
_nodes = CELL.table("compute_nodes")
# The oldest supported release may lack this table, so it is not part of the required schema.
_shares = sa.table("share_mapping", sa.column("instance_uuid"))

_STATE_COLUMNS: Final = ("uuid", "display_name", "host", "vm_state", "task_state", "power_state", "locked_by")
_SERVERS: Final = (
    sa.select(*(_instances.c[name] for name in _STATE_COLUMNS), _extra.c.pci_requests)
    # `network_info` is large, so the query searches it in the database instead of fetching it.
    .add_columns(_networks.c.network_info.contains('"vnic_type": "accelerator-direct').label("has_accelerator_port"))
    .outerjoin_from(_instances, _extra, _extra.c.instance_uuid == _instances.c.uuid)
    .outerjoin(_networks, _networks.c.instance_uuid == _instances.c.uuid)
    .where(_instances.c.deleted == 0, _instances.c.hidden.is_not(True), _instances.c.host.is_not(None))
)
_HOSTS: Final = (
    sa.select(*(_services.c[name] for name in ("host", "uuid", "version", "forced_down", "last_seen_up", "created_at")))
    .add_columns(_services.c.disabled, _services.c.disabled_reason)
    .add_columns(_nodes.c.hypervisor_type, _nodes.c.hypervisor_version)
    .join_from(_services, _nodes, _nodes.c.host == _services.c.host)
    .where(_services.c.binary == "nova-compute", _services.c.deleted == 0, _nodes.c.deleted == 0)
)


class ServerState(NamedTuple):
    server: Server
    vm_state: str
    task_state: str | None = None
    power_state: int | None = None
    is_locked: bool = False
    pci_requests: tuple[PciRequest, ...] = ()
    has_accelerator_port: bool = False
    has_share: bool = False  # True if a Manila share is attached.


class ComputeHost(NamedTuple):
    service_uuid: str
    service_version: int
    is_up: bool
    hypervisor_type: str
    hypervisor_version: int
    node_count: int = 1
    disabled_reason: str | None = None  # None unless the host is disabled and has a reason.


def read_server_states(
    databases: NovaDatabases, *, hosts: Collection[str] | None = None, uuid: str | None = None
) -> tuple[dict[str, ServerState], list[str]]:
    """Return the servers' states by UUID, and an error for each cell that cannot be read.

    `hosts` limits the result to the servers on those hosts, and `uuid` limits it to one server.
    """
    query = _SERVERS.where(_instances.c.uuid == uuid) if uuid else _SERVERS

    def read(connection: sa.Connection) -> tuple[list[Any], set[str]]:
        has_share_table = sa.inspect(connection).has_table(_shares.name)
        with_share = set(connection.scalars(sa.select(_shares))) if has_share_table else set()
        return rows_among(connection, query, _instances.c.host, hosts), with_share

    by_cell, errors = databases.read_cells(read)
    states = {
        server: ServerState(
            Server(server, name or "", host, cell.uuid),
            vm_state,
            task_state,
            power_state,
            is_locked=locked_by is not None,
            pci_requests=_parse_pci_requests(pci_requests),
            has_accelerator_port=bool(has_accelerator_port),
            has_share=server in with_share,
        )
        for cell, (rows, with_share) in by_cell.items()
        for server, name, host, vm_state, task_state, power_state, locked_by, pci_requests, has_accelerator_port in rows
    }
    return states, list(errors.values())


def read_compute_hosts(databases: NovaDatabases, service_down_time: int) -> dict[str, ComputeHost]:
    """Return the hosts of the cells that can be read."""
    by_cell, _ = databases.read_cells(lambda connection: connection.execute(_HOSTS).all())
    now = datetime.datetime.now(datetime.UTC).replace(tzinfo=None)
    hosts: dict[str, ComputeHost] = {}
    for row in (row for rows in by_cell.values() for row in rows):
        is_up = (
            not row.forced_down and abs(now - (row.last_seen_up or row.created_at)).total_seconds() <= service_down_time
        )
        count = hosts[row.host].node_count + 1 if row.host in hosts else 1
        reason = row.disabled_reason if row.disabled and row.disabled_reason else None
        hosts[row.host] = ComputeHost(
            row.uuid, row.version or 0, is_up, row.hypervisor_type, row.hypervisor_version, count, reason
        )
    return hosts


def _parse_pci_requests(text: str | None) -> tuple[PciRequest, ...]:
    if text is None or text == "[]":
        return ()
    return msgspec.convert(unwrap(msgspec.json.decode(text)), tuple[PciRequest, ...], strict=False)
