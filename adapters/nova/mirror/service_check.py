"""The last look at chosen hosts, straight in their cells: the mirror may not yet know that one was disabled."""

import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Final

import sqlalchemy as sa

from shardsched.adapters.nova.mirror.readers.cell_database import IS_COMPUTE, in_background, services
from shardsched.adapters.nova.mirror.readers.cell_monitor import ANSWER_SECONDS
from shardsched.adapters.nova.mirror.readers.connections import Source, cell_mappings, open_api, open_cell
from shardsched.conf.settings import NovaSettings
from shardsched.db.claims.holds import NodeRef
from shardsched.db.sql.database import rows_among
from shardsched.model.errors import SchedulerError, Unreachable

DISABLED: Final = "it is disabled"
FORCED_DOWN: Final = "it is forced down"
DELETED: Final = "its service has been deleted"
CELL_DEAD: Final = "its cell's database does not answer"

_STATES = sa.select(services.c.host, services.c.disabled, services.c.forced_down).where(IS_COMPUTE)


@dataclass
class _Round:
    hosts: set[str] = field(default_factory=set)
    answer: Future[dict[str, str]] = field(default_factory=Future)


class Cells:
    """Safe for any number of threads. Those that ask of one cell together share a query, begun after they asked."""

    def __init__(self, settings: NovaSettings) -> None:
        self._settings = settings
        self._api = open_api(settings)
        self._sources: dict[str, Source] = {}
        self._lock = threading.Lock()
        self._next: dict[str, _Round] = {}
        self._asking: set[str] = set()

    def unusable(self, nodes: Iterable[NodeRef]) -> dict[str, str]:
        """Why, for each of the nodes' hosts that must not be chosen: one of this module's constants."""
        hosts_in: dict[str, set[str]] = {}
        for node in nodes:
            hosts_in.setdefault(node.cell, set()).add(node.host)
        answers = {cell: self._join(cell, hosts) for cell, hosts in hosts_in.items()}
        deadline = time.monotonic() + ANSWER_SECONDS
        found: dict[str, str] = {}
        for cell, hosts in hosts_in.items():
            try:
                faults = answers[cell].result(max(0, deadline - time.monotonic()))
            except (TimeoutError, SchedulerError):
                faults = dict.fromkeys(hosts, CELL_DEAD)
            found |= {host: faults[host] for host in hosts if host in faults}
        return found

    def close(self) -> None:
        self._api.close()
        for source in list(self._sources.values()):
            source.close()

    def _join(self, cell: str, hosts: set[str]) -> Future[dict[str, str]]:
        with self._lock:
            waiting = self._next.setdefault(cell, _Round())
            waiting.hosts |= hosts
            if cell not in self._asking:
                self._asking.add(cell)
                in_background(lambda: self._serve(cell))
            return waiting.answer

    def _serve(self, cell: str) -> None:
        while True:
            with self._lock:
                if (waiting := self._next.pop(cell, None)) is None:
                    self._asking.discard(cell)
                    return
            try:
                waiting.answer.set_result(self._ask(cell, sorted(waiting.hosts)))
            except Exception as error:
                waiting.answer.set_exception(error)

    def _ask(self, cell: str, hosts: list[str]) -> dict[str, str]:
        try:
            rows = self._source(cell).read(lambda connection: rows_among(connection, _STATES, services.c.host, hosts))
        except SchedulerError:
            # Its URL may have changed.
            if known := self._sources.pop(cell, None):
                known.close()
            raise
        faults = dict.fromkeys(set(hosts).difference(row.host for row in rows), DELETED)
        faults |= {row.host: FORCED_DOWN for row in rows if row.forced_down}
        return faults | {row.host: DISABLED for row in rows if row.disabled}

    def _source(self, cell: str) -> Source:
        if cell not in self._sources:
            mapping = next((each for each in self._api.read(cell_mappings) if each.uuid == cell), None)
            if mapping is None:
                raise Unreachable(f"no cell has the uuid {cell}")
            self._sources[cell] = open_cell(mapping, self._settings)
        return self._sources[cell]
