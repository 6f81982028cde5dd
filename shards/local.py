"""Runs workers inside the router's own process, for use without a broker."""

import threading
from collections.abc import Collection, Mapping, Sequence

from shardsched.conf.settings import Settings
from shardsched.db.ledger import Ledger
from shardsched.db.services.worker_registrations import LiveWorker, LiveWorkers
from shardsched.model.decision import Failed, Refused, ShardTrial
from shardsched.model.queue.proposals import BindRequest, ProposeRequest, ProposeResponse
from shardsched.model.requests.request import Request
from shardsched.rpc.protocol import BatchRequest, BatchResponse
from shardsched.shards.periodic_tasks import WorkerPeriodicTasks
from shardsched.shards.worker import Worker


class LocalWorkers:
    """Starts one worker for each shard when the router first needs it. Other routers never see these workers."""

    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self._ledger, self._settings = ledger, settings
        self._running: dict[str, tuple[Worker, WorkerPeriodicTasks]] = {}
        self._starting = threading.Lock()

    def list_workers(self, needed_shards: Collection[str]) -> LiveWorkers:
        with self._starting:
            for shard in set(needed_shards).difference(self._running):
                worker = Worker(shard, self._ledger, self._settings)
                self._running[shard] = worker, WorkerPeriodicTasks(worker, self._ledger, on_renamed=lambda: None)
                # Clean up now, because a CLI command usually exits before the periodic tasks first do so.
                self._ledger.clean_up(shard)
                worker.expire_claims()
            registrations = [worker.registration for worker, _ in self._running.values()]
        return LiveWorkers(tuple(map(self._ledger.workers.live_worker, registrations)), self._ledger.now())

    def schedule(self, worker: LiveWorker, batch: BatchRequest, timeout: float) -> BatchResponse:
        return self._running[worker.shard][0].schedule(batch)

    def collect(self, worker: LiveWorker, job_ids: Sequence[str], timeout: float) -> BatchResponse:
        return self._running[worker.shard][0].waiting_requests.collect(job_ids, timeout)

    def explain(
        self, worker: LiveWorker, request: Request, timeout: float, host: str | None = None
    ) -> ShardTrial | Failed:
        return self._running[worker.shard][0].explain(request, host)

    def catch_up(self, shards: Collection[str]) -> None:
        """Start any missing workers for these shards, and refresh their host tables from the database."""
        self.list_workers(shards)
        for shard in shards:
            self._running[shard][0].refresh_if_idle()

    def propose(self, worker: LiveWorker, message: ProposeRequest, timeout: float) -> ProposeResponse:
        return self._running[worker.shard][0].proposer.propose(message)

    def bind(self, worker: LiveWorker, message: BindRequest, timeout: float) -> dict[str, Refused | Failed]:
        return self._running[worker.shard][0].bindings.bind(message)

    def finish(self, worker: LiveWorker, placed: Mapping[str, bool], timeout: float) -> None:
        self._running[worker.shard][0].proposer.finish(placed)

    def close(self) -> None:
        for _, tasks in self._running.values():
            tasks.stop()
