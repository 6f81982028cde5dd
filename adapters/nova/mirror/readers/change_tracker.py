"""Detects changed rows in a table that has no changelog.

Reading only the rows after the last id or timestamp would miss changes: deletions leave no trace, timestamps have
one-second resolution, and ids become visible out of order. Instead the database sums a hash of each row, and only the
rows that changed the sum are fetched.
"""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, Final, NamedTuple

import msgspec
import sqlalchemy as sa

from shardsched.adapters.nova.mirror.readers.write_times import WriteTimes
from shardsched.db.sql.database import chunks

# To locate a change, the hashes are also summed per bucket. A row's bucket is `id % _BUCKETS`. The number of buckets is
# prime, so that ids with a fixed step, as on Galera, use every bucket.
_BUCKETS: Final = 2039
# MySQL returns this many rows as one JSON value, which stays far below a server's max_allowed_packet.
_ROWS_PER_JSON_VALUE: Final = 1000
_Column = sa.ColumnElement[Any]


@dataclass
class DirtySet:
    """The uuids of the objects that have changed in Nova and are not yet written to shardsched's database.

    If a sync pass fails, the uuids stay in the set for the next pass.
    """

    nodes: set[str] = field(default_factory=set)
    # The nodes whose gauges (reported numbers, such as free RAM) may have changed even if nothing else did.
    gauges: set[str] = field(default_factory=set)
    instances: set[str] = field(default_factory=set)
    aggregates_changed: bool = False
    all_changed: bool = True


class ReadScope(NamedTuple):
    """How much of the cloud a sync pass reads."""

    with_images: bool = False
    # A quick pass skips the instances and the `compute_nodes` rows, unless a compute node was added or removed.
    is_quick_pass: bool = False
    # If true, a table is skipped when the database reports no write to it since it was last read.
    skips_idle_tables: bool = False


class RowChanges(NamedTuple):
    rows: Sequence[Any] = ()  # The new and updated rows. Each row starts with the columns `id` and `hash`.
    deleted_ids: Sequence[int] = ()
    written_at: datetime.datetime | None = None  # When the table was last written. None if unknown or very recent.


class ChangeTracker:
    """Tracks changes to `columns` in the rows that match `where`.

    If `hash_columns` is given, only those columns are hashed. An update that changes none of them is not detected.

    `row_type` makes a large table quicker to read. It is a NamedTuple with the fields `id`, `hash` and then `columns`,
    which must be integers, booleans or short strings.
    """

    def __init__(
        self,
        key: _Column,
        columns: Sequence[_Column],
        *where: _Column,
        hash_columns: Sequence[_Column] | None = None,
        row_type: Any = None,
    ) -> None:
        self._key, self._columns, self._where, self._row_type = key, columns, where, row_type
        self._hash_columns = [key, *(columns if hash_columns is None else hash_columns)]
        self._hashes: list[dict[int, int]] = [{} for _ in range(_BUCKETS)]
        self._sums = [0] * _BUCKETS
        self._max_id = -1
        self._table, self._written_at = columns[0].table.name, RowChanges().written_at

    def read_changes(
        self, connection: sa.Connection, write_times: WriteTimes, bind_values: Mapping[str, Any] | None = None
    ) -> RowChanges:
        """Return the changes since the last `mark_seen`. The connection must be in a snapshot transaction."""
        written_at = write_times.get(self._table)
        is_idle = written_at is not None and written_at == self._written_at
        return (RowChanges() if is_idle else self._scan(connection, bind_values))._replace(written_at=written_at)

    def has_same_count(self, connection: sa.Connection) -> bool:
        """Return whether the table has as many rows as were last seen. This costs a third of `read_changes`."""
        count = sa.select(sa.func.count()).select_from(sa.table(self._table)).where(*self._where)
        return connection.scalar(count) == sum(map(len, self._hashes))

    def _scan(self, connection: sa.Connection, bind_values: Mapping[str, Any] | None) -> RowChanges:
        def fetch(query: "sa.Select[*tuple[Any, ...]]") -> Sequence[Any]:
            return connection.execute(query.where(*self._where), bind_values).all()

        key, row_hash = self._key, _row_hash(connection.dialect.name, self._hash_columns)

        def fetch_rows(*where: _Column) -> list[Any]:
            columns = key.label("id"), row_hash.label("hash"), *self._columns
            if self._row_type is None:
                return list(fetch(sa.select(*columns).where(*where)))
            if connection.dialect.name != "mysql":
                return list(map(self._row_type._make, fetch(sa.select(*columns).where(*where))))
            # PyMySQL parses each value in Python, which takes several times as long as decoding JSON.
            as_json = sa.select(sa.func.group_concat(sa.func.json_array(*columns))).where(*where)
            texts = fetch(as_json.group_by(key.op("DIV")(sa.literal_column(str(_ROWS_PER_JSON_VALUE)))))
            decode = msgspec.json.Decoder(list[self._row_type]).decode  # type: ignore[name-defined]
            return [row for (text,) in texts for row in decode(f"[{text}]")]

        if self._max_id < 0:
            return RowChanges(fetch_rows())
        [(total,)] = fetch(sa.select(sa.func.sum(row_hash)))
        difference = int(total or 0) - sum(self._sums)
        if not difference:
            return RowChanges()
        rows = fetch_rows(key > self._max_id)
        if difference == sum(row.hash for row in rows):
            return RowChanges(rows)
        # New rows do not explain the difference, so find the buckets of ids in which old rows changed or were deleted.
        bucket, is_old = key % sa.literal_column(str(_BUCKETS)), key <= self._max_id
        sums = dict(fetch(sa.select(bucket, sa.func.sum(row_hash)).where(is_old).group_by(bucket)))
        stale = [index for index, cached in enumerate(self._sums) if cached != sums.get(index, 0)]
        hashes = dict(fetch(sa.select(key, row_hash).where(is_old, bucket.in_(stale))))
        changed_ids = [id_ for id_, value in hashes.items() if self._hashes[id_ % _BUCKETS].get(id_) != value]
        rows += [row for chunk in chunks(changed_ids) for row in fetch_rows(key.in_(chunk))]
        return RowChanges(rows, [row_id for index in stale for row_id in self._hashes[index] if row_id not in hashes])

    def mark_seen(self, changes: RowChanges) -> None:
        self._written_at = changes.written_at
        for key in changes.deleted_ids:
            self._sums[key % _BUCKETS] -= self._hashes[key % _BUCKETS].pop(key)
        for key, row_hash in map(itemgetter(0, 1), changes.rows):
            bucket = self._hashes[key % _BUCKETS]
            self._sums[key % _BUCKETS] += row_hash - bucket.get(key, 0)
            bucket[key] = row_hash
        self._max_id = max([self._max_id, *map(itemgetter(0), changes.rows)])


class TableCache(ChangeTracker):
    """A ChangeTracker that also caches the rows."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.rows: dict[int, Any] = {}

    def update(self, changes: RowChanges) -> tuple[list[Any], Sequence[Any]]:
        """Accept the changes, and return the old and the new versions of the affected rows."""
        self.mark_seen(changes)
        row_ids = (*changes.deleted_ids, *(row.id for row in changes.rows))
        old_rows = [self.rows.pop(row_id) for row_id in row_ids if row_id in self.rows]
        self.rows.update((row.id, row) for row in changes.rows)
        return old_rows, changes.rows


def _row_hash(dialect: str, columns: Sequence[_Column]) -> sa.ColumnElement[int]:
    # CONCAT_WS skips a NULL together with its separator, so each `|` is passed as a value instead. Otherwise the hash
    # would not change when a value moves to an adjacent column that was NULL.
    parts = [part for column in columns for part in (column, sa.literal_column("'|'"))]
    text = sa.func.concat_ws(sa.literal_column("''"), *parts[:-1])
    if dialect == "postgresql":
        return sa.func.hashtext(text, type_=sa.BigInteger)
    # The CRC is applied twice because it is linear: the same edit to two rows would often cancel out in the sum.
    return sa.func.crc32(sa.func.crc32(text), type_=sa.BigInteger)
