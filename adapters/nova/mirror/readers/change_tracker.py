"""Finding which rows of someone else's table have changed.

No cursor would do: deletions leave no trace, timestamps count whole seconds, and ids become visible out of order.
So the server sums a hash of each row, and only the rows that explain a different sum cross the network.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

import sqlalchemy as sa

from shardsched.db.sql.database import chunks

# A prime, so that ids which go up in steps, as on Galera, still use every bucket.
_BUCKETS: Final = 2039


class Changes(NamedTuple):
    """The rows that are new or different, and the ids of those that have gone. A row has its `id` and its `hash`."""

    rows: Sequence[Any] = ()
    gone: Sequence[int] = ()


class Tracker:
    """Follows some columns of the rows that meet a condition. A change to any other column goes unnoticed.

    `witnesses` are enough of the columns to tell when a row has changed, if that is fewer than all.
    """

    def __init__(
        self,
        key: sa.ColumnElement[int],
        columns: Sequence[sa.ColumnElement[Any]],
        *where: sa.ColumnElement[bool],
        witnesses: Sequence[sa.ColumnElement[Any]] | None = None,
    ) -> None:
        self._key, self._columns, self._where = key, columns, where
        self._witnesses = [key, *(columns if witnesses is None else witnesses)]
        self._hashes: list[dict[int, int]] = [{} for _ in range(_BUCKETS)]
        self._sums = [0] * _BUCKETS
        self._highest = -1

    def changes(self, connection: sa.Connection, values: Mapping[str, Any] | None = None) -> Changes:
        """What differs from what was last accepted. The connection must be in a snapshot."""

        def fetch(query: "sa.Select[*tuple[Any, ...]]") -> Sequence[Any]:
            return connection.execute(query.where(*self._where), values).all()

        key, hashed = self._key, _hash(connection.dialect.name, self._witnesses)
        whole = sa.select(key.label("id"), hashed.label("hash"), *self._columns)
        if self._highest < 0:
            return Changes(fetch(whole))
        [(total,)] = fetch(sa.select(sa.func.sum(hashed)))
        unexplained = int(total or 0) - sum(self._sums)
        if not unexplained:
            return Changes()
        rows = list(fetch(whole.where(key > self._highest)))
        if unexplained == sum(row.hash for row in rows):
            return Changes(rows)
        bucket, older = key % sa.literal_column(str(_BUCKETS)), key <= self._highest
        sums = dict(fetch(sa.select(bucket, sa.func.sum(hashed)).where(older).group_by(bucket)))
        suspect = [number for number, known in enumerate(self._sums) if known != sums.get(number, 0)]
        present = dict(fetch(sa.select(key, hashed).where(older, bucket.in_(suspect))))
        differing = [each for each, value in present.items() if self._hashes[each % _BUCKETS].get(each) != value]
        rows += [row for some in chunks(differing) for row in fetch(whole.where(key.in_(some)))]
        return Changes(rows, [each for number in suspect for each in self._hashes[number] if each not in present])

    def accept(self, changes: Changes) -> None:
        for key in changes.gone:
            self._sums[key % _BUCKETS] -= self._hashes[key % _BUCKETS].pop(key)
        for key, hashed, *_ in changes.rows:
            known = self._hashes[key % _BUCKETS]
            self._sums[key % _BUCKETS] += hashed - known.get(key, 0)
            known[key] = hashed
            self._highest = max(self._highest, key)


class Copy(Tracker):
    """A tracker that keeps the rows too."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.rows: dict[int, Any] = {}

    def update(self, changes: Changes) -> tuple[list[Any], Sequence[Any]]:
        """Accept the changes, and give the rows concerned as they were and as they are."""
        self.accept(changes)
        before = [self.rows.pop(key) for key in (*changes.gone, *(row.id for row in changes.rows)) if key in self.rows]
        self.rows.update((row.id, row) for row in changes.rows)
        return before, changes.rows


def _hash(dialect: str, columns: Sequence[sa.ColumnElement[Any]]) -> sa.ColumnElement[int]:
    # CONCAT_WS passes over a NULL, so a value that moved to its empty neighbour would leave the text the same.
    parts = [part for column in columns for part in (column, sa.literal_column("'|'"))]
    text = sa.func.concat_ws(sa.literal_column("''"), *parts[:-1])
    if dialect == "postgresql":
        return sa.func.hashtext(text, type_=sa.BigInteger)
    # Twice, because CRC is linear: the same edit to two rows would too often cancel out in the sum.
    return sa.func.crc32(sa.func.crc32(text), type_=sa.BigInteger)
