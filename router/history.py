"""Logs scheduling decisions, and writes them to the database's history in a thread, so that callers do not wait."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence

from shardsched.db.history import LINGER_SECONDS, History, HistoryEntry
from shardsched.model.decision import Placed
from shardsched.model.errors import ErrorCode, SchedulerError
from shardsched.model.reports.history import Operation
from shardsched.router.routing.routed_request import RoutedRequest

LOG = logging.getLogger(__name__)

_INSTANCES_PER_ROW = 2000
# New entries are dropped at this limit, to bound the buffer's memory while the database is down.
_MAX_BUFFERED_INSTANCES = 50_000
_TRIM_SECONDS = 60.0
_CLOSE_TIMEOUT_SECONDS = 5.0


class HistoryRecorder:
    """Buffers history entries and writes them in batches.

    `get_size` returns `[router] history_size`, the number of instances whose decisions are kept. A size of 0 turns the
    history off. `on_dropped` is called with the number of entries that were discarded without being written.
    """

    def __init__(self, history: History, get_size: Callable[[], int], on_dropped: Callable[[int], None]) -> None:
        self._history, self._get_size, self._on_dropped = history, get_size, on_dropped
        self._buffer: list[HistoryEntry] = []
        self._buffered_instances = self._instances_since_trim = 0
        self._trimmed_at = -math.inf
        self._buffer_lock, self._flush_lock = threading.Lock(), threading.Lock()
        self._flush_needed, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="write the history", daemon=True)
        self._thread.start()

    def record(self, results: Sequence[RoutedRequest], seconds: float, operation: Operation | None = None) -> None:
        """Add the decisions, which took `seconds`, to the history.

        `operation` says what the requests are for, and defaults to "schedule". If a request has a `change` (a resize or
        move), that change is recorded instead of `operation`.
        """
        if not self._get_size():
            return
        now, operation = time.time(), operation or Operation()
        entries = [
            HistoryEntry(
                (request := routed.request).id,
                request.instances,
                request.resources,
                request.flavor.name,
                request.project,
                now,
                seconds,
                (routed.shard_order.route, routed.shard_order.reason, routed.shard_order.shards),
                routed.visits,
                routed.decision,
                request.change.kind if request.change else operation.name,
                request.zone,
                request.change.current_host if request.change else operation.source_host,
            )
            for routed in results
            if routed.decision
        ]
        self.add(entries)

    def add(self, entries: Sequence[HistoryEntry]) -> None:
        if not self._get_size():
            return
        with self._buffer_lock:
            if self._buffered_instances >= _MAX_BUFFERED_INSTANCES:
                self._on_dropped(len(entries))
                return
            self._buffer += entries
            self._buffered_instances += sum(len(entry.instances) for entry in entries)
        self._flush_needed.set()

    def flush(self) -> None:
        """Write the buffered entries. If the database is unreachable, raise and keep them for the next flush."""
        with self._flush_lock:
            size = self._get_size()
            # One database row holds many entries. Trimming deletes only whole rows, so limit a row to about a tenth of
            # the history's size. With larger rows, trimming could not keep the history close to that size.
            tenth_of_size = max(1, size // 10)
            remaining = len(self._buffer)
            while remaining:
                count, instances = self._measure_next_row(remaining, min(_INSTANCES_PER_ROW, tenth_of_size))
                try:
                    self._history.append(self._buffer[:count])
                except Exception as error:
                    if isinstance(error, SchedulerError) and error.code is ErrorCode.UNREACHABLE:
                        raise
                    request_ids = [entry.request_id for entry in self._buffer[:count]]
                    LOG.warning("Dropping requests %s from the history: %r", request_ids, error)
                    self._on_dropped(count)
                with self._buffer_lock:
                    del self._buffer[:count]
                    self._buffered_instances -= instances
                remaining -= count
                self._instances_since_trim += instances
            # Trim once the history has grown by a tenth, or after any growth if the last trim was long ago.
            trim_threshold = 1 if time.monotonic() > self._trimmed_at + _TRIM_SECONDS else tenth_of_size
            if self._instances_since_trim >= trim_threshold:
                self._history.trim(size)
                self._instances_since_trim, self._trimmed_at = 0, time.monotonic()

    def close(self) -> None:
        self._closing.set()
        self._flush_needed.set()
        self._thread.join(_CLOSE_TIMEOUT_SECONDS)

    def _measure_next_row(self, max_entries: int, max_instances: int) -> tuple[int, int]:
        """Return how many entries go into the next row, and how many instances they have."""
        count = instances = 0
        while count < max_entries and instances < max_instances:
            instances += len(self._buffer[count].instances)
            count += 1
        return count, instances

    def _run(self) -> None:
        """Flush whenever there are entries, and once more on closing. The thread sleeps while the router is idle."""
        is_failing = is_last_flush = False
        while not is_last_flush:
            self._flush_needed.wait()
            self._flush_needed.clear()
            is_last_flush = self._closing.is_set()
            try:
                self.flush()
                is_failing = False
            except Exception as error:
                if not is_failing:
                    LOG.warning("Cannot write the history: %s", error, exc_info=not isinstance(error, SchedulerError))
                is_failing = True
                self._flush_needed.set()
            self._closing.wait(LINGER_SECONDS)


def log_decisions(results: Sequence[RoutedRequest]) -> None:
    """Log each decision. Placements and overload errors are too frequent for any level but DEBUG."""
    is_debug = LOG.isEnabledFor(logging.DEBUG)
    for routed in results:
        decision = routed.decision
        if isinstance(decision, Placed):
            if is_debug:
                hosts = [placement.host for placement in decision.placements]
                LOG.debug("Request %r is placed in shard %s, on %s", routed.request.id, decision.shard, hosts)
        elif decision:
            level = logging.DEBUG if decision.error is ErrorCode.OVERLOADED else logging.INFO
            LOG.log(level, "Request %r ended with %s: %r", routed.request.id, decision.error.value, decision.message)
