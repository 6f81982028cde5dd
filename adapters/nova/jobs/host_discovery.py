"""Maps new compute hosts to their Nova cells, for `[scheduler] discover_hosts_in_cells_interval`."""

import logging
from contextlib import closing
from typing import Any

import oslo_messaging
import sqlalchemy as sa

from shardsched.adapters.nova.databases.connections import CellMapping
from shardsched.adapters.nova.databases.nova_databases import NovaDatabases
from shardsched.adapters.nova.databases.schemas import API, CELL
from shardsched.adapters.nova.objects.primitives import to_primitive
from shardsched.model.errors import SchedulerError
from shardsched.rpc.transport import SEND_RETRIES, translate_errors

LOG = logging.getLogger(__name__)

_RPC_TIMEOUT_SECONDS = 30
_MAPPINGS = API.table("host_mappings")
_NODES = CELL.table("compute_nodes")
_UNMAPPED_HOSTS = sa.select(_NODES.c.host).where(_NODES.c.deleted == 0, _NODES.c.mapped < 1).distinct()


class HostDiscovery:
    """Creates host mappings through nova-conductor, in the same way as nova-compute saves its objects."""

    def __init__(self, databases: NovaDatabases, transport: Any) -> None:
        self._databases = databases
        target = oslo_messaging.Target(topic="conductor", version="3.0")
        self._conductor = oslo_messaging.get_rpc_client(
            transport, target, timeout=_RPC_TIMEOUT_SECONDS, retry=SEND_RETRIES
        )

    def run(self) -> None:
        errors = []
        for cell in self._databases.list_cells():
            try:
                self._discover_in_cell(cell)
            except SchedulerError as error:
                errors.append(str(error))
        if errors:
            raise SchedulerError("; ".join(errors))

    def _discover_in_cell(self, cell: CellMapping) -> None:
        with closing(self._databases.open_cell(cell)) as source:
            hosts = source.read(lambda connection: set(connection.scalars(_UNMAPPED_HOSTS)))
        for host in sorted(hosts - self._mapped_hosts()):
            try:
                self._create_mapping(host, cell)
            except SchedulerError:
                # Another scheduler or nova-manage may have just mapped the same host.
                if host not in self._mapped_hosts():
                    raise
            else:
                LOG.info("Discovered the host %r in the cell %r", host, cell.name)

    def _mapped_hosts(self) -> set[str]:
        return self._databases.api.read(lambda connection: set(connection.scalars(sa.select(_MAPPINGS.c.host))))

    def _create_mapping(self, host: str, cell: CellMapping) -> None:
        cell_mapping = to_primitive("CellMapping", "1.1", id=cell.id, uuid=cell.uuid)
        mapping = to_primitive("HostMapping", "1.0", host=host, cell_mapping=cell_mapping)
        context = {"user_id": None, "project_id": None, "is_admin": True}
        with translate_errors("nova-conductor"):
            self._conductor.call(context, "object_action", objinst=mapping, objmethod="create", args=[], kwargs={})
