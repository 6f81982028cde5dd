"""Keeping the history of decisions, off the callers' path."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence

from shardsched.db.reporting.history import LINGER_SECONDS, History, HistoryEntry
from shardsched.model.decision import Placed
from shardsched.model.errors import ErrorCode, SchedulerError
from shardsched.router.routing.ordering import RoutedRequest
from shardsched.router.routing.routes import ShardOrder

LOG = logging.getLogger(__name__)

_INSTANCES_PER_ROW = 2000
# While the database is away, no more than this many instances' entries wait in memory.
_MOST_WAITING = 50_000
_TRIM_SECONDS = 60.0
_CLOSING_SECONDS = 5.0


class HistoryRecorder:
    """`size` gives the present `[router] history_size`. `dropped` is told of requests that could not be kept."""

    def __init__(self, history: History, size: Callable[[], int], dropped: Callable[[int], None]) -> None:
        self._history, self._size, self._dropped = history, size, dropped
        self._waiting: list[HistoryEntry] = []
        self._instances_waiting = self._since_trim = 0
        self._trimmed_at = -math.inf
        self._is_failing = False
        self._lock, self._writing = threading.Lock(), threading.Lock()
        self._wanted, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def record(self, trips: Sequence[RoutedRequest], itineraries: Sequence[object], seconds: float) -> None:
        _log(trips)
        if not self._size():
            return
        now = time.time()
        entries = [
            HistoryEntry(
                (request := trip.request).id,
                request.instances,
                request.resources,
                request.flavor.name,
                request.project,
                now,
                seconds,
                itinerary[:3] if isinstance(itinerary, ShardOrder) else (None, "it could not be routed", ()),
                trip.stops,
                trip.decision,
                request.change.kind if request.change else "schedule",
            )
            for trip, itinerary in zip(trips, itineraries, strict=True)
            if trip.decision
        ]
        self.keep(entries)

    def keep(self, entries: Sequence[HistoryEntry]) -> None:
        if not self._size():
            return
        with self._lock:
            if self._instances_waiting >= _MOST_WAITING:
                self._dropped(len(entries))
                return
            self._waiting += entries
            self._instances_waiting += sum(len(entry.instances) for entry in entries)
        self._wanted.set()

    def flush(self) -> None:
        """Write what waits. Raises SchedulerError, and then keeps it for another try."""
        with self._writing:
            size = self._size()
            # Rows are deleted whole, so a small history needs small rows.
            tenth = max(1, size // 10)
            left = len(self._waiting)
            while left:
                count, instances = self._next_row(left, min(_INSTANCES_PER_ROW, tenth))
                try:
                    self._history.append(self._waiting[:count])
                except SchedulerError as error:
                    if error.code is ErrorCode.UNREACHABLE:
                        raise
                    lacking = [entry.request_id for entry in self._waiting[:count]]
                    LOG.warning("The history lacks requests %s: %s", lacking, error)
                    self._dropped(count)
                with self._lock:
                    del self._waiting[:count]
                    self._instances_waiting -= instances
                left, self._since_trim = left - count, self._since_trim + instances
            if self._since_trim >= (1 if time.monotonic() > self._trimmed_at + _TRIM_SECONDS else tenth):
                self._history.trim(size)
                self._since_trim, self._trimmed_at = 0, time.monotonic()

    def close(self) -> None:
        self._closing.set()
        self._wanted.set()
        self._thread.join(_CLOSING_SECONDS)

    def _next_row(self, most_entries: int, most_instances: int) -> tuple[int, int]:
        count = instances = 0
        while count < most_entries and instances < most_instances:
            instances += len(self._waiting[count].instances)
            count += 1
        return count, instances

    def _run(self) -> None:
        while True:
            self._wanted.wait()
            self._wanted.clear()
            is_last = self._closing.is_set()
            try:
                self.flush()
                self._is_failing = False
            except SchedulerError as error:
                if not self._is_failing:
                    LOG.warning("Cannot write the history: %s", error)
                self._is_failing = True
                self._wanted.set()
            if is_last:
                return
            self._closing.wait(LINGER_SECONDS)


def _log(trips: Sequence[RoutedRequest]) -> None:
    """Placements, and a flood's rejections, are too many for any level but debug."""
    logs_all = LOG.isEnabledFor(logging.DEBUG)
    for trip in trips:
        decision = trip.decision
        if isinstance(decision, Placed):
            if logs_all:
                hosts = [placement.host for placement in decision.placements]
                LOG.debug("Request %r is placed in shard %s, on %s", trip.request.id, decision.shard, hosts)
        elif decision:
            level = logging.DEBUG if decision.error is ErrorCode.OVERLOADED else logging.INFO
            LOG.log(level, "Request %r gets %s: %r", trip.request.id, decision.error.value, decision.message)
