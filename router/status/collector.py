"""Collects the data for health, metrics and the status page. If one source fails, only its own part is left empty."""

import functools
import math
import threading
import time
from collections.abc import Callable, Collection, Hashable
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol, TypeVar

from shardsched.concurrency.threads import run_in_thread
from shardsched.conf.settings import Settings
from shardsched.db.inventory.loads import LoadCoverage
from shardsched.db.ledger import Ledger
from shardsched.db.services.worker_registrations import LiveWorker
from shardsched.model.errors import SchedulerError
from shardsched.model.reports.history import HistoryRecord
from shardsched.model.reports.readiness import Readiness, RouterState
from shardsched.router.status.load_coverage import read_load_coverage
from shardsched.router.status.warnings import DeploymentStatus
from shardsched.rpc.protocol import MetricFamily

T = TypeVar("T")

# The first timeout is for a database read. The second is for a health probe or a call to a worker. A Prometheus scrape
# waits for a read and then for a call, so the sum of the two must stay below the default scrape timeout of 10 s.
_READ_TIMEOUT_SECONDS = 5.0
_CALL_TIMEOUT_SECONDS = 2.0
_CACHE_SECONDS = 0.5  # Results are cached this long, so that HTTP clients cannot overload the database or the workers.
_REFUSALS_SHOWN = 12


class BrokerCalls(Protocol):
    """The calls that the collector makes over the broker. Both raise a SchedulerError if they get no reply."""

    def metrics(self, worker: LiveWorker, timeout: float) -> list[MetricFamily]: ...

    def probe(self) -> None: ...


class NameLookup(Protocol):
    """Translates between instances' ids and their names in a system such as Nova. Methods may raise SchedulerError."""

    def names_of(self, instances: Collection[str]) -> dict[str, str]: ...

    def instances_named(self, name: str) -> list[str]: ...


class Health(NamedTuple):
    """An error message for each component. A healthy component has None."""

    database_error: str | None
    broker_error: str | None
    router_error: str | None

    @property
    def errors(self) -> list[str]:
        return [error_message for error_message in self if error_message]


class StatusCollector:
    def __init__(
        self,
        ledger: Ledger,
        broker: BrokerCalls,
        settings: Callable[[], Settings],
        readiness: Callable[[], Readiness],
        name_lookup: NameLookup | None,
    ) -> None:
        self.settings, self.readiness = settings, readiness
        self._ledger, self._broker, self._name_lookup = ledger, broker, name_lookup
        self._calls = _BackgroundCalls()
        self._history_lock, self._name_lookup_lock = threading.Lock(), threading.Lock()

    def health(self) -> Health:
        deadline = time.monotonic() + _CALL_TIMEOUT_SECONDS
        database = self._calls.submit("clock", self._ledger.now)
        broker = self._calls.submit("broker", self._broker.probe)
        is_running = self.readiness().state not in (RouterState.STARTING, RouterState.STOPPING)
        return Health(
            _describe_error(database, "the database", deadline),
            _describe_error(broker, "the broker", deadline),
            None if is_running else "the router is starting or stopping, and takes no calls",
        )

    def readiness_errors(self) -> list[str]:
        """Return every reason why a request could fail now."""
        return list(dict.fromkeys([*self.health().errors, *(it.message for it in self.readiness().problems)]))

    def readiness_notes(self) -> list[str]:
        """Return a note for each Nova cell that is down.

        A down cell is not a readiness error, because requests that need the cell would fail under any scheduler. Also,
        an error would make all routers unready at once, which would block their rolling restart.
        """
        mirror = self._read("mirror", self._ledger.mirror.status) if self.settings().nova else None
        names = sorted(name for cell, name in mirror.cells.items() if cell in mirror.dead_cells) if mirror else []
        return [f"requests that need the cell {name} fail, because its database cannot be read" for name in names]

    def deployment_status(self) -> DeploymentStatus | None:
        return self._read("deployment", lambda: DeploymentStatus.of(self._ledger, self.settings()))

    def load_coverage(self) -> dict[str, LoadCoverage] | None:
        return self._read("load", lambda: read_load_coverage(self._ledger, self.settings()))

    def refusals(self) -> list[HistoryRecord] | None:
        return self._read("refusals", lambda: self._ledger.history.refusals(_REFUSALS_SHOWN))

    def find_request(self, name: str) -> list[HistoryRecord] | None:
        """Return the history of a request or an instance, newest first, or None if it cannot be read in time."""
        return self._read_one_at_a_time(self._history_lock, f"request {name}", lambda: self._ledger.why(name)[::-1])

    def instances_named(self, name: str) -> list[str] | None:
        """Return the ids of the instances that have this name, or None if the names cannot be read in time."""
        if (lookup := self._name_lookup) is None:
            return []
        return self._read_one_at_a_time(self._name_lookup_lock, f"named {name}", lambda: lookup.instances_named(name))

    def names_of(self, instances: frozenset[str]) -> dict[str, str]:
        """Return the instances' names by id, or an empty dict if the names cannot be read in time."""
        if (lookup := self._name_lookup) is None or not instances:
            return {}
        return self._read_one_at_a_time(self._name_lookup_lock, instances, lambda: lookup.names_of(instances)) or {}

    def worker_metrics(self) -> dict[LiveWorker, list[MetricFamily] | None]:
        """Return each live worker's metrics, or None for a worker that did not answer."""
        live = self._read("workers", self._ledger.workers.list_live)
        deadline = time.monotonic() + _CALL_TIMEOUT_SECONDS
        futures = {
            worker: self._calls.submit(
                (worker.shard, worker.name), functools.partial(self._broker.metrics, worker, _CALL_TIMEOUT_SECONDS)
            )
            for worker in (live.workers if live else ())
        }
        return {worker: _result_or_none(future, deadline) for worker, future in futures.items()}

    def _read_one_at_a_time(self, lock: threading.Lock, key: Hashable, read: Callable[[], T]) -> T | None:
        """Run one read at a time, so that the status page's visitors cannot use up the database connections."""

        def read_with_lock() -> T:
            if not lock.acquire(timeout=_READ_TIMEOUT_SECONDS):
                raise TimeoutError
            try:
                return read()
            finally:
                lock.release()

        return self._read(key, read_with_lock)

    def _read(self, key: Hashable, read: Callable[[], T]) -> T | None:
        """Return the result of `read`, which is cached under `key`, or None if the read fails or times out."""
        return _result_or_none(self._calls.submit(key, read), time.monotonic() + _READ_TIMEOUT_SECONDS)


class _BackgroundCalls:
    """Runs each call on a thread, because the call may hang.

    If a call with the same key is running or has just ended, `submit` returns that call's future instead.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: dict[Hashable, Future[Any]] = {}
        self._stale_at: dict[Hashable, float] = {}

    def submit(self, key: Hashable, call: Callable[[], T]) -> Future[T]:
        with self._lock:
            now = time.monotonic()
            for stale_key in [each for each, stale_at in self._stale_at.items() if stale_at <= now]:
                del self._latest[stale_key], self._stale_at[stale_key]
            if key not in self._latest:
                self._latest[key], self._stale_at[key] = run_in_thread(lambda: self._run(key, call)), math.inf
            return self._latest[key]

    def _run(self, key: Hashable, call: Callable[[], T]) -> T:
        try:
            return call()
        finally:
            with self._lock:
                self._stale_at[key] = time.monotonic() + _CACHE_SECONDS


def _result_or_none(future: Future[T], deadline: float) -> T | None:
    try:
        return future.result(max(0, deadline - time.monotonic()))
    except (SchedulerError, TimeoutError):
        return None


def _describe_error(future: Future[T], component: str, deadline: float) -> str | None:
    try:
        future.result(max(0, deadline - time.monotonic()))
    except (SchedulerError, TimeoutError) as error:
        # Leave out the error's own text, because it may name a database user and the status page has no authentication.
        is_unreachable = not isinstance(error, SchedulerError) or error.code == "unreachable"
        return f"{component} does not answer" if is_unreachable else f"{component} fails; see the router's log"
    return None
