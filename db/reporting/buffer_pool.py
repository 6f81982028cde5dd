"""Reads the sizes of InnoDB's buffer pool and the main tables. Scheduling is slow if the tables outgrow the pool."""

from typing import NamedTuple

import sqlalchemy as sa

from shardsched.db.schema import claims, nodes

# The sizes come from the server's statistics, so no table is scanned. Any account that can use a table sees its size.
_SIZES = sa.text(
    "SELECT @@innodb_buffer_pool_size, COALESCE(SUM(data_length + index_length), 0) FROM information_schema.tables "
    "WHERE table_schema = DATABASE() AND table_name IN (:claims, :nodes)"
).bindparams(claims=claims.name, nodes=nodes.name)


class BufferPool(NamedTuple):
    size_bytes: int
    needed_bytes: int  # The size of the `nodes` and `claims` tables, with their indexes.


def read(connection: sa.Connection) -> BufferPool | None:
    """Return the sizes on MariaDB or MySQL, or else None.

    Other databases need no such check, because they can fall back on the operating system's file cache.
    """
    if connection.dialect.name != "mysql":
        return None
    return BufferPool(*map(int, connection.execute(_SIZES).one()))
