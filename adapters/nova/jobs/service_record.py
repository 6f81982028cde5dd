"""The `nova-scheduler` row in `services`, by which `openstack compute service list` shows a scheduler as up."""

import contextlib
import uuid
from datetime import UTC, datetime

import sqlalchemy as sa

from shardsched.adapters.nova.mirror.readers.connections import Source, table

_BINARY = "nova-scheduler"
_SERVICES = table(
    "services",
    "uuid host binary topic report_count disabled forced_down version last_seen_up created_at updated_at deleted",
)
_LIVE = _SERVICES.c.deleted == 0


class ServiceRow:
    """The only row of Nova's that shardsched writes. Where nova-scheduler ran on this host, it is that one's row."""

    def __init__(self, cell0: Source, host: str) -> None:
        self._cell0, self._host = cell0, host

    def report(self) -> None:
        # Two routers on one host can both find the row missing.
        with contextlib.suppress(sa.exc.IntegrityError):
            self._cell0.read(self._touch)

    def _touch(self, connection: sa.Connection) -> None:
        columns, now = _SERVICES.c, datetime.now(UTC).replace(tzinfo=None, microsecond=0)
        # Nova's upgrade checks go by the oldest version of any service, so ours follows the conductors'.
        conductors = sa.select(sa.func.min(columns.version)).where(_LIVE, columns.binary == "nova-conductor")
        version = connection.scalar(conductors)
        seen = {"last_seen_up": now, "updated_at": now} | ({"version": version} if version else {})
        ours = _SERVICES.update().where(_LIVE, columns.binary == _BINARY, columns.host == self._host)
        if not connection.execute(ours.values(report_count=columns.report_count + 1, **seen)).rowcount:
            identity = {"uuid": str(uuid.uuid4()), "host": self._host, "binary": _BINARY, "topic": "scheduler"}
            state = {"report_count": 1, "disabled": False, "forced_down": False, "deleted": 0, "version": 0}
            connection.execute(_SERVICES.insert().values(identity | state | seen | {"created_at": now}))
