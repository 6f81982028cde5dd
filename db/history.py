"""Stores the history of scheduling decisions, which the commands `why` and `history` read.

Writing an indexed row for each request would cost about as much as writing the request's claim. Instead, one row holds
a compressed batch of entries, and lists a checksum of each request id and instance name in the batch. A search by name,
which is rare, scans those lists. Readers get each entry as a `HistoryRecord`.
"""

import base64
import math
import struct
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Final, NamedTuple

import msgspec
import sqlalchemy as sa

from shardsched.db.schema import history
from shardsched.db.sql.database import Database
from shardsched.model.decision import Decision, Failed, Placed, Refused, WeigherShare
from shardsched.model.reports.history import (
    HistoryFilter,
    HistoryRecord,
    HostChoice,
    RunnerUp,
    ShardVisit,
    cause_of,
    decode_details,
)

# The maximum time that an entry waits in a router's buffer before the router starts to write it.
LINGER_SECONDS: Final = 0.25
_MAX_RECORDS_PER_NAME: Final = 20
_MAX_TRIMMED_ROWS: Final = 20_000
_ROWS_PER_READ: Final = 500


class StoredVisit(msgspec.Struct, array_like=True, gc=False):
    """The stored form of a `ShardVisit` (what happened to a request in one shard)."""

    shard: str
    worker: str | None
    resends: int
    details: bytes  # The number of attempts and the hosts' scores, which `decode_details` decodes.
    failure: Refused | Failed | None


class HistoryEntry(msgspec.Struct, array_like=True, gc=False):
    """The stored form of a `HistoryRecord`. The request's hints and image properties are never stored.

    Fields are stored by position, so a new field goes at the end and has a default.
    """

    request_id: str
    instances: tuple[str, ...]
    resources: dict[str, int]
    flavor: str | None
    project: str | None
    answered_at: float
    seconds: float  # How long the answer took.
    route: tuple[str | None, str, tuple[str, ...]]  # The route's name, why it was chosen, and its shards.
    visits: list[StoredVisit]
    decision: Decision
    operation: str = "schedule"
    zone: str | None = None
    source_host: str | None = None
    reason: str | None = None


class SearchResult(NamedTuple):
    records: list[HistoryRecord]  # The matching records, oldest first.
    begins_at: float | None  # The time of the history's oldest entry, whether it matches or not.
    instances: int  # The number of instances that the whole history covers.


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[HistoryEntry]).decode


class History:
    def __init__(self, database: Database) -> None:
        self._database = database

    def append(self, entries: Sequence[HistoryEntry]) -> None:
        instances = [name for entry in entries for name in entry.instances]
        row = {
            "instances": len(instances),
            "refusals": sum(isinstance(entry.decision, Refused) for entry in entries),
            "checksums": _checksums([entry.request_id for entry in entries] + instances),
            "entries": base64.b64encode(zlib.compress(_encode(entries), 1)).decode(),
        }
        self._database.write(lambda connection: connection.execute(history.insert(), row))

    def trim(self, instances_to_keep: int) -> None:
        """Delete the oldest rows, as long as the remaining rows cover at least `instances_to_keep` instances."""
        total = sa.select(sa.func.sum(history.c.instances))
        oldest = sa.select(history.c.id, history.c.instances).order_by(history.c.id).limit(_MAX_TRIMMED_ROWS)

        def last_row_to_delete(connection: sa.Connection) -> int | None:
            excess = int(connection.scalar(total) or 0) - instances_to_keep
            if excess <= 0:
                return None
            last_id = None
            for row_id, instance_count in connection.execute(oldest.limit(min(excess, _MAX_TRIMMED_ROWS))):
                excess -= instance_count
                if excess >= 0:
                    last_id = row_id
            return last_id

        if (last := self._database.snapshot(last_row_to_delete)) is not None:
            self._database.execute(history.delete().where(history.c.id <= last))

    def why(self, name: str) -> list[HistoryRecord]:
        """Return the latest records that have `name` as their request id or as an instance name, oldest first."""

        def is_named(entry: HistoryEntry) -> bool:
            return name == entry.request_id or name in entry.instances

        has_checksum = history.c.checksums.contains(_checksums([name]))
        if not (records := self._latest(has_checksum, is_named, _MAX_RECORDS_PER_NAME)):
            time.sleep(2 * LINGER_SECONDS)  # A router may still be buffering the entry.
            records = self._latest(has_checksum, is_named, _MAX_RECORDS_PER_NAME)
        return records[::-1]

    def refusals(self, count: int) -> list[HistoryRecord]:
        """Return the latest refusals, newest first."""
        return self._latest(history.c.refusals > 0, lambda entry: isinstance(entry.decision, Refused), count)

    def search(self, wanted: HistoryFilter, *, in_detail: bool) -> SearchResult:
        """Scan the whole history for the records that match.

        Without `in_detail`, the records omit the shards that were tried and the hosts' scores, which is much faster.
        """
        records, begins_at, instance_count = [], math.inf, 0
        for entry in self._all_entries():
            begins_at, instance_count = min(begins_at, entry.answered_at), instance_count + len(entry.instances)
            if wanted.matches(entry.answered_at, entry.project, entry.flavor, entry.decision):
                records.append(_to_record(entry, in_detail=in_detail))
        records.sort(key=lambda record: record.answered_at)
        return SearchResult(records, None if begins_at == math.inf else begins_at, instance_count)

    def _all_entries(self) -> Iterator[HistoryEntry]:
        def read_rows(below_id: int) -> Sequence[sa.Row[int, str]]:
            query = sa.select(history.c.id, history.c.entries).where(history.c.id < below_id)
            query = query.order_by(history.c.id.desc()).limit(_ROWS_PER_READ)
            return self._database.read(lambda connection: connection.execute(query).all())

        # Read from the newest row backwards, so that the loop ends even while routers keep adding rows.
        newest = self._database.read(lambda connection: connection.scalar(sa.select(sa.func.max(history.c.id))))
        below_id, packed_rows = (newest or 0) + 1, list[str]()
        while rows := read_rows(below_id):
            below_id = rows[-1].id
            packed_rows += (row.entries for row in rows)
        # A write that is retried after a lost connection can leave two copies of a row.
        for packed in dict.fromkeys(reversed(packed_rows)):
            yield from _unpack(packed)

    def _latest(
        self, where: sa.ColumnElement[bool], matches: Callable[[HistoryEntry], bool], count: int
    ) -> list[HistoryRecord]:
        """Return up to `count` records, newest first. `where` selects rows, and `matches` selects their entries."""

        def entries(connection: sa.Connection) -> Iterator[HistoryEntry]:
            # A write that is retried after a lost connection can leave two copies of a row.
            seen = set()
            rows = sa.select(history.c.id).where(where).order_by(history.c.id.desc()).limit(10 * count)
            for row_id in connection.scalars(rows).all():
                packed = connection.scalar(sa.select(history.c.entries).where(history.c.id == row_id))
                if packed and packed not in seen:
                    seen.add(packed)
                    yield from filter(matches, reversed(_unpack(packed)))

        latest_entries = self._database.read(lambda connection: list(islice(entries(connection), count)))
        return [_to_record(entry) for entry in sorted(latest_entries, key=lambda entry: -entry.answered_at)]


def _checksums(names: Sequence[str]) -> str:
    """Return each name's CRC-32 as eight hex digits, with spaces between them."""
    return struct.pack(f">{len(names)}I", *map(zlib.crc32, map(str.encode, names))).hex(" ", 4)


def _unpack(packed: str) -> list[HistoryEntry]:
    return _decode(zlib.decompress(base64.b64decode(packed)))


def _to_record(entry: HistoryEntry, *, in_detail: bool = True) -> HistoryRecord:
    route, route_reason, shards = entry.route
    return HistoryRecord(
        request_id=entry.request_id,
        instances=entry.instances,
        resources=entry.resources,
        flavor=entry.flavor,
        project=entry.project,
        answered_at=entry.answered_at,
        seconds=entry.seconds,
        route=route,
        route_reason=route_reason,
        shards=shards,
        visits=tuple(map(_visit, entry.visits)) if in_detail else (),
        decision=entry.decision,
        choices=tuple(_choices(entry)) if in_detail else (),
        operation=entry.operation,
        zone=entry.zone,
        source_host=entry.source_host,
        reason=entry.reason,
        cause=cause_of(entry.decision),
    )


def _choices(entry: HistoryEntry) -> Iterator[HostChoice]:
    """Yield why each placed instance got its host: the score from each weigher, and the next best hosts."""
    if isinstance(entry.decision, Placed) and entry.visits and entry.visits[-1].details:
        _, details_by_instance = decode_details(entry.visits[-1].details)
        for placement, details in zip(entry.decision.placements, details_by_instance, strict=False):
            host_count, passed_count, weigher_rows, runner_up_rows = details
            weigher_shares = tuple(WeigherShare(*row) for row in weigher_rows)
            score = math.fsum(weigher.share for weigher in weigher_shares)
            runners_up = tuple(RunnerUp(*row) for row in runner_up_rows)
            yield HostChoice(
                placement.instance, placement.host, host_count, passed_count, score, weigher_shares, runners_up
            )


def _visit(visit: StoredVisit) -> ShardVisit:
    attempts = decode_details(visit.details)[0] if visit.details else 0
    failure = visit.failure
    error, message = (failure.error, failure.message) if failure else (None, "")
    funnel = failure.funnel if isinstance(failure, Refused) else ()  # The host count after each filter.
    return ShardVisit(visit.shard, visit.worker, attempts, visit.resends, error, message, funnel)
