"""`[scheduler] discover_hosts_in_cells_interval`: map new computes to their cells."""

import logging
from contextlib import closing
from typing import Any

import oslo_messaging
import sqlalchemy as sa

from shardsched.adapters.nova.jobs.databases import Databases
from shardsched.adapters.nova.mirror.readers.connections import CellMapping, table
from shardsched.adapters.nova.rpc import versioned_objects
from shardsched.model.errors import SchedulerError
from shardsched.rpc.transport import SEND_RETRIES, translated

LOG = logging.getLogger(__name__)

_CALL_SECONDS = 30
_MAPPINGS = table("host_mappings", "host")
_NODES = table("compute_nodes", "host mapped deleted")
_NEW_HOSTS = sa.select(_NODES.c.host).where(_NODES.c.deleted == 0, _NODES.c.mapped < 1).distinct()


class Discovery:
    """Nova's conductor is asked to make each mapping, as a compute asks it to save its objects."""

    def __init__(self, databases: Databases, transport: Any) -> None:
        self._databases = databases
        target = oslo_messaging.Target(topic="conductor", version="3.0")
        self._conductor = oslo_messaging.get_rpc_client(transport, target, timeout=_CALL_SECONDS, retry=SEND_RETRIES)

    def run(self) -> None:
        """A cell that fails does not keep the others from being searched."""
        troubles = []
        for cell in self._databases.cells():
            try:
                self._search(cell)
            except SchedulerError as error:
                troubles.append(str(error))
        if troubles:
            raise SchedulerError("; ".join(troubles))

    def _search(self, cell: CellMapping) -> None:
        with closing(self._databases.open(cell)) as source:
            hosts = source.read(lambda connection: set(connection.scalars(_NEW_HOSTS)))
        for host in sorted(hosts - self._mapped()):
            try:
                self._map(host, cell)
            except SchedulerError:
                # Another scheduler, or nova-manage, may just have found it too.
                if host not in self._mapped():
                    raise
            else:
                LOG.info("Discovered the host %r in the cell %r", host, cell.name)

    def _mapped(self) -> set[str]:
        return self._databases.api.read(lambda connection: set(connection.scalars(sa.select(_MAPPINGS.c.host))))

    def _map(self, host: str, cell: CellMapping) -> None:
        in_cell = versioned_objects.primitive("CellMapping", "1.1", id=cell.id, uuid=cell.uuid)
        mapping = versioned_objects.primitive("HostMapping", "1.0", host=host, cell_mapping=in_cell)
        context = {"user_id": None, "project_id": None, "is_admin": True}
        with translated("nova-conductor"):
            self._conductor.call(context, "object_action", objinst=mapping, objmethod="create", args=[], kwargs={})
