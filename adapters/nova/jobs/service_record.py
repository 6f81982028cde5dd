"""Maintains the `nova-scheduler` row in `services`, so that `openstack compute service list` shows it as up."""

import contextlib
import uuid
from datetime import UTC, datetime

import sqlalchemy as sa

from shardsched.adapters.nova.databases.connections import SourceDatabase
from shardsched.adapters.nova.databases.schemas import CELL

_BINARY = "nova-scheduler"
_SERVICES = CELL.table("services")
_NOT_DELETED = _SERVICES.c.deleted == 0


class ServiceRecord:
    """Updates this host's nova-scheduler row, or creates the row. This is shardsched's only direct write to Nova."""

    def __init__(self, cell0: SourceDatabase, host: str) -> None:
        self._cell0, self._host = cell0, host

    def report(self) -> None:
        # Two routers on one host can race to insert the row.
        with contextlib.suppress(sa.exc.IntegrityError):
            # Despite its name, `read` can write. It opens no transaction, so each statement commits at once.
            self._cell0.read(self._write_heartbeat)

    def _write_heartbeat(self, connection: sa.Connection) -> None:
        columns, now = _SERVICES.c, datetime.now(UTC).replace(tzinfo=None, microsecond=0)
        # Nova's upgrade checks use the oldest version of any service. This row copies the conductors' version, because
        # an older version would make the cloud look only partly upgraded.
        conductors = sa.select(sa.func.min(columns.version)).where(_NOT_DELETED, columns.binary == "nova-conductor")
        version = connection.scalar(conductors)
        heartbeat = {"last_seen_up": now, "updated_at": now} | ({"version": version} if version else {})
        update = _SERVICES.update().where(_NOT_DELETED, columns.binary == _BINARY, columns.host == self._host)
        if not connection.execute(update.values(report_count=columns.report_count + 1, **heartbeat)).rowcount:
            identity = {"uuid": str(uuid.uuid4()), "host": self._host, "binary": _BINARY, "topic": "scheduler"}
            state = {"report_count": 1, "disabled": False, "forced_down": False, "deleted": 0, "version": 0}
            connection.execute(_SERVICES.insert().values(identity | state | heartbeat | {"created_at": now}))
