"""What a router knows of live workers, and of the database's clock."""

import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Sequence

from shardsched.db.services.worker_registrations import LEASE_SECONDS, LiveWorker
from shardsched.model.errors import SchedulerError
from shardsched.router.dispatch.worker_client import WorkerClient

LOG = logging.getLogger(__name__)

_SUSPECT_SECONDS = 10.0


class WorkerRegistry:
    def __init__(self, workers: WorkerClient, read_cancelled: Callable[[], frozenset[str]]) -> None:
        self._workers, self._read_cancelled = workers, read_cancelled
        self._known: tuple[LiveWorker, ...] | None = None
        self.cancelled: frozenset[str] = frozenset()
        self._by_shard: dict[str, list[LiveWorker]] = {}
        self._suspect_until: dict[tuple[str, str], float] = {}
        self._clock_offset = 0.0
        self._reading = threading.Lock()
        self._read_began = self._trouble_at = -math.inf
        self.trouble: str | None = None

    def reread(self, needed: Collection[str] = ()) -> None:
        """Callers that arrive together share one read, begun after they arrived."""
        arrived = time.monotonic()
        with self._reading:
            if self._read_began > arrived and (self.trouble or all(map(self.live, needed))):
                return
            self._read_began = time.monotonic()
            try:
                roster = self._workers.roster(needed)
                # Taken after the read, so that a deadline errs on the early side.
                self._clock_offset = roster.now - time.monotonic()
                # A cancellation changes every epoch, so no work is sent under a new one until it is known.
                if roster.workers != self._known:
                    self.cancelled, self._known = self._read_cancelled(), roster.workers
            except SchedulerError as error:
                if not self.trouble:
                    LOG.warning("Cannot read which workers are alive: %s", error)
                self.trouble, self._trouble_at = str(error), time.monotonic()
                return
            if time.monotonic() - self._read_began > LEASE_SECONDS / 2:
                self._trouble_at = time.monotonic()
            by_shard: dict[str, list[LiveWorker]] = {}
            for worker in roster.workers:
                by_shard.setdefault(worker.shard, []).append(worker)
            self._by_shard, self.trouble = by_shard, None

    @property
    def is_sure(self) -> bool:
        """False during and just after an outage or stall of the database, when good workers' leases have lapsed."""
        return not self.trouble and time.monotonic() - self._trouble_at > LEASE_SECONDS

    @property
    def names(self) -> set[tuple[str, str]]:
        """The shard and name of each live worker."""
        return {worker[:2] for worker in self._known or ()}

    def live(self, shard: str) -> Sequence[LiveWorker]:
        """The shard's workers, without those that lately failed to answer, unless there are no others."""
        workers = self._by_shard.get(shard, ())
        now = time.monotonic()
        return [worker for worker in workers if self._suspect_until.get(worker[:2], -math.inf) < now] or workers

    def suspect(self, worker: LiveWorker) -> None:
        self._suspect_until[worker[:2]] = time.monotonic() + _SUSPECT_SECONDS

    def database_time(self, monotonic: float) -> float:
        return monotonic + self._clock_offset
