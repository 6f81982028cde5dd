"""Asks MariaDB when each table was last written, so that the mirror's periodic sync need not scan an idle table.

MySQL caches this time for a day, and PostgreSQL does not record it, so their tables are always scanned.
"""

import datetime
from collections.abc import Mapping
from typing import Final

import sqlalchemy as sa

from shardsched.adapters.nova.databases.connections import SourceDatabase

WriteTimes = Mapping[str, datetime.datetime]
"""The time of each table's last write. A table that was written within `_SETTLE_TIME` is left out."""

# MariaDB records the second in which the last committed transaction began. Another transaction that began in that
# second could commit later and leave the time unchanged. A time is therefore trusted only after such a transaction
# should have ended: the time must be older than the lock wait timeout of 50 s.
_SETTLE_TIME: Final = datetime.timedelta(seconds=60)
_QUERY = sa.text(
    "SELECT table_name, COALESCE(update_time, create_time), NOW() FROM information_schema.tables "
    "WHERE table_schema = DATABASE() AND engine = 'InnoDB' AND table_name IN :names"
).bindparams(sa.bindparam("names", expanding=True))


def read_write_times(source: SourceDatabase) -> WriteTimes:
    """Return when each table was last written.

    Call this before reading the tables. In the other order, a write could come after the rows are read and still be
    included in the time. The table would then look idle, and later syncs would miss that write.
    """
    return source.read(lambda connection: _read(connection, source.table_names))


def _read(connection: sa.Connection, names: list[str]) -> WriteTimes:
    if not getattr(connection.dialect, "is_mariadb", False):
        return {}
    rows = connection.execute(_QUERY, {"names": names})
    return {name: written_at for name, written_at, now in rows if written_at and now - written_at >= _SETTLE_TIME}
