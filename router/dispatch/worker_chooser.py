"""Chooses which of a shard's workers gets the next call, based on this router's open calls to each worker."""

import random
from collections import Counter
from collections.abc import Sequence

from shardsched.db.services.worker_registrations import LiveWorker
from shardsched.router.dispatch.race_budget import RaceBudget

# A worker whose call has been open for this long may be stuck, so it gets no more batches until that call ends.
_SLOW_CALL_SECONDS = 1.0
# A batch of at least this many requests may be sent to a busy worker, which decodes and decides it during the previous
# batch's commit. A smaller batch waits in the router, where it can share a call with later batches.
_LARGE_BATCH_REQUESTS = 500


class WorkerChooser:
    """Tracks the open calls to one shard. The caller must hold the lock of that shard's queue. Times are monotonic."""

    def __init__(self) -> None:
        self.race_budget = RaceBudget()
        self._call_starts: dict[str, list[float]] = {}  # When each open `schedule` call began, by worker name.
        self._open_queries: Counter[str] = Counter()  # The open calls that claim nothing, by worker name.
        self._last_worker = ""

    def start_batch(self, workers: Sequence[LiveWorker], request_count: int, now: float) -> LiveWorker | None:
        """Choose a worker for a `schedule` call and count the call as open. Return None if the batch must wait."""
        responsive = [worker for worker in workers if not self._is_slow(worker, now)]
        if self.race_budget.is_exceeded:
            # The workers are losing too many races for the same hosts, so use only one worker. Take the first by name,
            # so that every router picks the same worker.
            responsive = sorted(responsive, key=lambda worker: worker.name)[:1]
        usable = [worker for worker in responsive if worker.name not in self._call_starts]
        if not usable and request_count >= _LARGE_BATCH_REQUESTS:
            usable = [worker for worker in responsive if len(self._call_starts[worker.name]) == 1]
        if not usable:
            return None
        chosen = self._choose(usable)
        self._call_starts.setdefault(chosen.name, []).append(now)
        return chosen

    def end_batch(self, worker: LiveWorker, started: float) -> None:
        starts = self._call_starts[worker.name]
        starts.remove(started)
        if not starts:
            del self._call_starts[worker.name]

    def start_query(self, workers: Sequence[LiveWorker]) -> LiveWorker:
        """Choose a worker for a call that claims nothing, and count the call as open."""
        chosen = self._choose(workers)
        self._open_queries[chosen.name] += 1
        return chosen

    def end_query(self, worker: LiveWorker) -> None:
        self._open_queries[worker.name] -= 1

    def _is_slow(self, worker: LiveWorker, now: float) -> bool:
        starts = self._call_starts.get(worker.name)
        return starts is not None and now - starts[0] >= _SLOW_CALL_SECONDS

    def _choose(self, workers: Sequence[LiveWorker]) -> LiveWorker:
        """Prefer a worker with no open call, and then the last worker used, whose host table is the freshest."""

        def rank(worker: LiveWorker) -> tuple[bool, bool, float]:
            is_in_use = worker.name in self._call_starts or self._open_queries[worker.name] > 0
            return is_in_use, worker.name != self._last_worker, random.random()

        chosen = min(workers, key=rank)
        self._last_worker = chosen.name
        return chosen
