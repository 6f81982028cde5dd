"""Keeps a separate queue for each shard, so that a slow or dead shard delays no other."""

from concurrent.futures import ThreadPoolExecutor

from shardsched.concurrency.periodic import PeriodicTasks
from shardsched.conf.settings import RouterSettings
from shardsched.db.ledger import Ledger
from shardsched.model.decision import Failed, ShardTrial
from shardsched.model.errors import Overloaded
from shardsched.model.requests.request import Request
from shardsched.router.dispatch.shard_batch import ShardBatch
from shardsched.router.dispatch.shard_queue import InProgressCounts, ShardQueue
from shardsched.router.dispatch.worker_client import WorkerClient
from shardsched.router.dispatch.worker_registry import WorkerRegistry

_POLL_SECONDS = 0.4
# Threads are started on demand, one for each call that this router has open to a worker.
MAX_WORKER_CALLS = 4096


class Dispatcher:
    def __init__(self, settings: RouterSettings, workers: WorkerClient, ledger: Ledger, max_worker_calls: int) -> None:
        self.settings, self.workers = settings, workers
        self.registry = WorkerRegistry(workers, ledger)
        self.registry.refresh()
        self._executor = ThreadPoolExecutor(max_worker_calls, "dispatch")
        self._queues: dict[str, ShardQueue] = {}
        self._tasks = PeriodicTasks()
        self._tasks.start("poll for live workers", _POLL_SECONDS, self._poll)

    def queue_for(self, shard: str) -> ShardQueue:
        if shard not in self._queues:
            self._queues.setdefault(shard, ShardQueue(shard, lambda: self.settings, self.registry, self._executor))
        return self._queues[shard]

    def submit(self, batch: ShardBatch) -> None:
        self.queue_for(batch.shard).submit(batch)

    def explain(self, shard: str, request: Request, deadline: float, host: str | None = None) -> ShardTrial | Failed:
        queue = self.queue_for(shard)
        try:
            with queue.admit_one():
                return queue.query(
                    lambda worker, timeout: self.workers.explain(worker, request, timeout, host), deadline
                )
        except Overloaded as error:
            return Failed.of(error, shard)

    def in_progress_by_shard(self) -> dict[str, InProgressCounts]:
        return {shard: queue.in_progress() for shard, queue in list(self._queues.items())}

    def close(self) -> None:
        self._tasks.stop()
        self._executor.shutdown()

    def _poll(self) -> None:
        self.registry.refresh()
        for queue in list(self._queues.values()):
            queue.dispatch()
