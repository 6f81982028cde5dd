"""Stores the history of decisions. Each row holds one batch of a router's entries in a compressed document.

A row and an index entry for each request would cost about as much as its claim. Instead a row lists a checksum of each
request id and instance name, and a search, which is rare, scans those lists.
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
from shardsched.model.decision import Decision, Failed, Placed, Refused, Share
from shardsched.model.reports.history import Account, Choice, HistoryFilter, RunnerUp, Visit, cause_of, decode_details

# The longest that a router buffers an entry before it starts to write it.
LINGER_SECONDS: Final = 0.25
ACCOUNTS_SHOWN: Final = 20
_MAX_TRIMMED_ROWS: Final = 20_000
_ROWS_PER_READ: Final = 500


class StoredVisit(msgspec.Struct, array_like=True, gc=False):
    """The stored form of a Visit (one shard's try at a request). `details` is still as the worker encoded it."""

    shard: str
    worker: str | None
    resends: int
    details: bytes
    failure: Refused | Failed | None


class HistoryEntry(msgspec.Struct, array_like=True, gc=False):
    """The stored form of an Account (a decision record). The request's hints and image properties are never stored.

    Fields are stored by position, so a new field goes at the end and has a default.
    """

    request_id: str
    instances: tuple[str, ...]
    resources: dict[str, int]
    flavor: str | None
    project: str | None
    answered_at: float
    seconds: float
    route: tuple[str | None, str, tuple[str, ...]]
    visits: list[StoredVisit]
    decision: Decision
    operation: str = "schedule"
    zone: str | None = None
    source_host: str | None = None
    reason: str | None = None


class SearchResult(NamedTuple):
    accounts: list[Account]  # Oldest first.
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

    def trim(self, instances: int) -> None:
        """Delete the oldest rows, keeping at least the decisions for this many instances."""
        total = sa.select(sa.func.sum(history.c.instances))
        oldest = sa.select(history.c.id, history.c.instances).order_by(history.c.id).limit(_MAX_TRIMMED_ROWS)

        def last_row_to_delete(connection: sa.Connection) -> int | None:
            excess = int(connection.scalar(total) or 0) - instances
            if excess <= 0:
                return None
            last_id = None
            for row_id, size in connection.execute(oldest.limit(min(excess, _MAX_TRIMMED_ROWS))):
                excess -= size
                if excess >= 0:
                    last_id = row_id
            return last_id

        if (last := self._database.snapshot(last_row_to_delete)) is not None:
            self._database.execute(history.delete().where(history.c.id <= last))

    def why(self, name: str) -> list[Account]:
        """Return the latest decision records of the requests with this id or instance, oldest first."""

        def is_named(entry: HistoryEntry) -> bool:
            return name == entry.request_id or name in entry.instances

        has_checksum = history.c.checksums.contains(_checksums([name]))
        if not (accounts := self._latest(has_checksum, is_named, ACCOUNTS_SHOWN)):
            time.sleep(2 * LINGER_SECONDS)  # A router may still be buffering the entry.
            accounts = self._latest(has_checksum, is_named, ACCOUNTS_SHOWN)
        return accounts[::-1]

    def refusals(self, count: int) -> list[Account]:
        """Return the latest refusals, newest first."""
        return self._latest(history.c.refusals > 0, lambda entry: isinstance(entry.decision, Refused), count)

    def search(self, wanted: HistoryFilter, *, in_detail: bool) -> SearchResult:
        """Read the whole history. Without `in_detail` the records have no visits or choices, which is much faster."""
        accounts, begins_at, instances = [], math.inf, 0
        for entry in self._all_entries():
            begins_at, instances = min(begins_at, entry.answered_at), instances + len(entry.instances)
            if wanted.matches(entry.answered_at, entry.project, entry.flavor, entry.decision):
                accounts.append(_account(entry, in_detail=in_detail))
        accounts.sort(key=lambda account: account.answered_at)
        return SearchResult(accounts, None if begins_at == math.inf else begins_at, instances)

    def _all_entries(self) -> Iterator[HistoryEntry]:
        def read_rows(before: int) -> Sequence[sa.Row[int, str]]:
            query = sa.select(history.c.id, history.c.entries).where(history.c.id < before)
            query = query.order_by(history.c.id.desc()).limit(_ROWS_PER_READ)
            return self._database.read(lambda connection: connection.execute(query).all())

        # Reading from the newest row backwards ends even while routers keep adding rows.
        newest = self._database.read(lambda connection: connection.scalar(sa.select(sa.func.max(history.c.id))))
        before, packed_rows = (newest or 0) + 1, list[str]()
        while rows := read_rows(before):
            before = rows[-1].id
            packed_rows += (row.entries for row in rows)
        # A write that is retried after a lost connection can leave two copies of a row.
        for packed in dict.fromkeys(reversed(packed_rows)):
            yield from _unpack(packed)

    def _latest(
        self, where: sa.ColumnElement[bool], matches: Callable[[HistoryEntry], bool], count: int
    ) -> list[Account]:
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
        return [_account(entry) for entry in sorted(latest_entries, key=lambda entry: -entry.answered_at)]


def _checksums(names: Sequence[str]) -> str:
    return struct.pack(f">{len(names)}I", *map(zlib.crc32, map(str.encode, names))).hex(" ", 4)


def _unpack(packed: str) -> list[HistoryEntry]:
    return _decode(zlib.decompress(base64.b64decode(packed)))


def _account(entry: HistoryEntry, *, in_detail: bool = True) -> Account:
    route, route_reason, shards = entry.route
    return Account(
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


def _choices(entry: HistoryEntry) -> Iterator[Choice]:
    if isinstance(entry.decision, Placed) and entry.visits and entry.visits[-1].details:
        _, scores = decode_details(entry.visits[-1].details)
        for placement, (hosts, passed, parts, others) in zip(entry.decision.placements, scores, strict=False):
            score, shares = math.fsum(part[-1] for part in parts), tuple(Share(*part) for part in parts)
            runners_up = tuple(RunnerUp(*other) for other in others)
            yield Choice(placement.instance, placement.host, hosts, passed, score, shares, runners_up)


def _visit(visit: StoredVisit) -> Visit:
    attempts = decode_details(visit.details)[0] if visit.details else 0
    failure = visit.failure
    error, message = (failure.error, failure.message) if failure else (None, "")
    funnel = failure.funnel if isinstance(failure, Refused) else ()
    return Visit(visit.shard, visit.worker, attempts, visit.resends, error, message, funnel)
