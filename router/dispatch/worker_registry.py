"""A router's cache of the live workers, the cancelled calls and the offset of the database's clock."""

import logging
import math
import threading
import time
from collections.abc import Collection, Sequence

from shardsched.db.ledger import Ledger
from shardsched.db.services.worker_registrations import REGISTRATION_SECONDS, LiveWorker
from shardsched.model.errors import SchedulerError
from shardsched.router.dispatch.worker_client import WorkerClient

LOG = logging.getLogger(__name__)

_SUSPECT_SECONDS = 10.0  # How long a worker is avoided after it fails to reply.


class WorkerRegistry:
    def __init__(self, client: WorkerClient, ledger: Ledger) -> None:
        self.cancelled_calls: frozenset[str] = frozenset()
        self.last_error: str | None = None
        self.client, self._ledger = client, ledger
        self._workers: tuple[LiveWorker, ...] | None = None
        self._by_shard: dict[str, list[LiveWorker]] = {}
        self._suspect_until: dict[tuple[str, str], float] = {}
        self._clock_offset = 0.0
        self._lock = threading.Lock()
        self._read_started_at = self._outage_at = -math.inf

    def refresh(self, needed_shards: Collection[str] = ()) -> None:
        """Reread the live workers and the cancelled calls. Concurrent callers may share one read."""
        arrived_at = time.monotonic()
        with self._lock:
            # Another caller may have started a read since this call arrived. Reuse that read if it failed, or if it
            # found a worker for each needed shard.
            if self._read_started_at > arrived_at and (self.last_error or all(map(self.live_workers, needed_shards))):
                return
            self._read_started_at = time.monotonic()
            try:
                live = self.client.list_workers(needed_shards)
                # Read the local clock after the database's, so that `to_database_time` can make a deadline slightly
                # early, but never late.
                self._clock_offset = live.now - time.monotonic()
                # Cancelling a call increments every worker's epoch (fencing token), and so changes `live.workers`. Read
                # the cancellations before using a new epoch, or a cancelled call could be sent under that epoch.
                if live.workers != self._workers:
                    self.cancelled_calls, self._workers = self._ledger.cancelled_calls(), live.workers
            except SchedulerError as error:
                if not self.last_error:
                    LOG.warning("Cannot read which workers are alive: %s", error)
                self.last_error, self._outage_at = str(error), time.monotonic()
                return
            # A slow read counts as an outage, because workers may have been unable to renew their registrations.
            if time.monotonic() - self._read_started_at > REGISTRATION_SECONDS / 2:
                self._outage_at = time.monotonic()
            by_shard: dict[str, list[LiveWorker]] = {}
            for worker in live.workers:
                by_shard.setdefault(worker.shard, []).append(worker)
            self._by_shard, self.last_error = by_shard, None

    @property
    def is_reliable(self) -> bool:
        """Whether the list of workers can be trusted.

        During and just after a database outage, a healthy worker may be missing from the list.
        """
        return not self.last_error and time.monotonic() - self._outage_at > REGISTRATION_SECONDS

    def worker_keys(self) -> set[tuple[str, str]]:
        return set(map(_key, self._workers or ()))

    def live_workers(self, shard: str) -> Sequence[LiveWorker]:
        """Return the shard's workers that have not recently failed to reply. If all have failed, return them all."""
        workers, now = self._by_shard.get(shard, ()), time.monotonic()
        return [worker for worker in workers if self._suspect_until.get(_key(worker), -math.inf) < now] or workers

    def mark_suspect(self, worker: LiveWorker) -> None:
        self._suspect_until[_key(worker)] = time.monotonic() + _SUSPECT_SECONDS

    def fence(self, worker: LiveWorker) -> None:
        self._ledger.workers.fence(worker)

    def to_database_time(self, monotonic_time: float) -> float:
        return monotonic_time + self._clock_offset


def _key(worker: LiveWorker) -> tuple[str, str]:
    return worker.shard, worker.name
