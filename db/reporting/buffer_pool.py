"""Compares InnoDB's buffer pool with the tables that every placement reads and writes at random places."""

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
    needed_bytes: int  # The size of the nodes and the claims, with their indexes.


def read(connection: sa.Connection) -> BufferPool | None:
    """Return None unless the database is MariaDB or MySQL. The others also use the operating system's cache."""
    if connection.dialect.name != "mysql":
        return None
    return BufferPool(*map(int, connection.execute(_SIZES).one()))
