"""A queue for each shard, so that one shard's trouble is no other's."""

import logging
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from shardsched.conf.settings import RouterSettings
from shardsched.db.ledger import Ledger
from shardsched.model.decision import Failed, ShardTrial
from shardsched.model.errors import ErrorCode, Overloaded, Unreachable
from shardsched.model.request import Request
from shardsched.router.dispatch.shard_batch import ShardBatch
from shardsched.router.dispatch.shard_queue import Load, ShardQueue
from shardsched.router.dispatch.worker_client import WorkerClient
from shardsched.router.dispatch.worker_registry import WorkerRegistry

LOG = logging.getLogger(__name__)

_POLL_SECONDS = 0.4
# Threads are started as needed, one for each worker that has a call from this router.
MOST_FLIGHTS = 4096


class Dispatcher:
    def __init__(self, settings: RouterSettings, workers: WorkerClient, ledger: Ledger, most_flights: int) -> None:
        self._settings, self.workers, self._leases = settings, workers, ledger.leases
        self.directory = WorkerRegistry(workers, ledger.cancelled)
        self.directory.reread()
        self._flights = ThreadPoolExecutor(most_flights, "flight")
        self._queues: dict[str, ShardQueue] = {}
        self._stopping = threading.Event()
        self._poller = threading.Thread(target=self._poll, daemon=True)
        self._poller.start()

    def reconfigure(self, settings: RouterSettings) -> None:
        self._settings = settings

    def reread(self) -> None:
        self.directory.reread()

    def submit(self, parcel: ShardBatch) -> None:
        self._queue(parcel.shard).submit(parcel)

    def explain(self, shard: str, request: Request, deadline: float) -> ShardTrial | Failed:
        try:
            with self._queue(shard).admitted():
                return self._ask_any(shard, request, deadline)
        except Overloaded as error:
            return Failed.of(error, shard)

    def loads(self) -> dict[str, Load]:
        return {shard: queue.load() for shard, queue in list(self._queues.items())}

    def close(self) -> None:
        self._stopping.set()
        self._poller.join()
        self._flights.shutdown()

    def _queue(self, shard: str) -> ShardQueue:
        return self._queues.get(shard) or self._queues.setdefault(
            shard,
            ShardQueue(shard, lambda: self._settings, self.workers, self.directory, self._leases, self._flights.submit),
        )

    def _ask_any(self, shard: str, request: Request, deadline: float) -> ShardTrial | Failed:
        while (left := deadline - time.monotonic()) > 0:
            if not self.directory.live(shard):
                self.directory.reread([shard])
            if not (live := self.directory.live(shard)):
                message = self.directory.trouble or f"the shard {shard} has no live worker"
                return Failed(ErrorCode.SHARD_UNAVAILABLE, message, shard)
            worker = random.choice(live)
            try:
                return self.workers.explain(worker, request, left)
            except Unreachable:
                self.directory.suspect(worker)
                time.sleep(_POLL_SECONDS)
        return Failed(ErrorCode.DEADLINE_EXCEEDED, f"no worker of the shard {shard} answered in time", shard)

    def _poll(self) -> None:
        while not self._stopping.wait(_POLL_SECONDS):
            try:
                self.directory.reread()
                for queue in list(self._queues.values()):
                    queue.advance()
            except Exception:
                LOG.exception("The router's periodic task failed")
