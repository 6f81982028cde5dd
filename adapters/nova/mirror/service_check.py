"""Checks the chosen hosts' compute services in the cell databases, because shardsched's copy may be stale."""

import enum
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from shardsched.adapters.nova.databases.connections import SourceDatabase, open_api, open_cell, read_cell_mappings
from shardsched.adapters.nova.mirror.readers.cell_database import IS_COMPUTE, services
from shardsched.adapters.nova.mirror.readers.cell_monitor import CELL_TIMEOUT_SECONDS
from shardsched.concurrency.threads import run_in_thread
from shardsched.conf.settings import NovaSettings
from shardsched.db.claims.holds import NodeRef
from shardsched.db.sql.database import chunks
from shardsched.db.sql.pipeline import fetch
from shardsched.db.sql.prepared import PreparedStatement
from shardsched.model.errors import SchedulerError, Unreachable

_SERVICE_STATES = PreparedStatement(
    sa.select(services.c.host, services.c.disabled, services.c.forced_down).where(
        IS_COMPUTE, services.c.host.in_(sa.bindparam("hosts", expanding=True))
    )
)


class UnavailableReason(enum.Flag):
    DISABLED = enum.auto()
    FORCED_DOWN = enum.auto()
    DELETED = enum.auto()
    CELL_DEAD = enum.auto()


@dataclass
class _PendingQuery:
    hosts: set[str] = field(default_factory=set)
    result: Future[dict[str, UnavailableReason]] = field(default_factory=Future)


class ServiceChecker:
    """Reads the current state of compute services. It can be shared between threads.

    Concurrent checks of a cell share one query. A check never joins a query that is already running, because that
    query's result could be out of date.
    """

    def __init__(self, settings: NovaSettings) -> None:
        self._settings, self._api = settings, open_api(settings)
        self._sources: dict[str, SourceDatabase] = {}
        self._lock = threading.Lock()
        self._pending: dict[str, _PendingQuery] = {}
        self._busy_cells: set[str] = set()

    def find_unavailable(self, nodes: Iterable[NodeRef]) -> dict[str, UnavailableReason]:
        """Map the name of each unavailable host to the reason. A host can be both disabled and forced down."""
        hosts_by_cell: dict[str, set[str]] = {}
        for node in nodes:
            hosts_by_cell.setdefault(node.cell, set()).add(node.host)
        futures = {cell: self._enqueue(cell, hosts) for cell, hosts in hosts_by_cell.items()}
        deadline = time.monotonic() + CELL_TIMEOUT_SECONDS
        unavailable: dict[str, UnavailableReason] = {}
        for cell, hosts in hosts_by_cell.items():
            try:
                reasons = futures[cell].result(max(0, deadline - time.monotonic()))
            except (TimeoutError, SchedulerError):
                reasons = dict.fromkeys(hosts, UnavailableReason.CELL_DEAD)
            unavailable |= {host: reasons[host] for host in hosts if host in reasons}
        return unavailable

    def close(self) -> None:
        self._api.close()
        for source in list(self._sources.values()):
            source.close()

    def _enqueue(self, cell: str, hosts: set[str]) -> Future[dict[str, UnavailableReason]]:
        with self._lock:
            query = self._pending.setdefault(cell, _PendingQuery())
            query.hosts |= hosts
            if cell not in self._busy_cells:
                self._busy_cells.add(cell)
                run_in_thread(lambda: self._run_queries(cell))
            return query.result

    def _run_queries(self, cell: str) -> None:
        while True:
            with self._lock:
                if (query := self._pending.pop(cell, None)) is None:
                    self._busy_cells.discard(cell)
                    return
            try:
                query.result.set_result(self._query_services(cell, sorted(query.hosts)))
            except Exception as error:
                query.result.set_exception(error)

    def _query_services(self, cell: str, hosts: list[str]) -> dict[str, UnavailableReason]:
        def read(connection: sa.Connection) -> list[tuple[Any, ...]]:
            statements = (_SERVICE_STATES.bind(connection.dialect, hosts=list(chunk)) for chunk in chunks(hosts))
            return [row for statement in statements for row in fetch(connection, statement)]

        try:
            rows = self._get_source(cell).read(read)
        except SchedulerError:
            # The cell's URL may have changed, so the next query looks it up again.
            if source := self._sources.pop(cell, None):
                source.close()
            raise
        reasons = dict.fromkeys(set(hosts).difference(host for host, _, _ in rows), UnavailableReason.DELETED)
        reasons |= {host: UnavailableReason.FORCED_DOWN for host, _, forced_down in rows if forced_down}
        for host in (host for host, disabled, _ in rows if disabled):
            reasons[host] = reasons.get(host, UnavailableReason(0)) | UnavailableReason.DISABLED
        return reasons

    def _get_source(self, cell: str) -> SourceDatabase:
        if cell not in self._sources:
            mappings = {mapping.uuid: mapping for mapping in self._api.read(read_cell_mappings)}
            if cell not in mappings:
                raise Unreachable(f"no cell has the uuid {cell}")
            self._sources[cell] = open_cell(mappings[cell], self._settings)
        return self._sources[cell]
