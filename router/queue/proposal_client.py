"""One flight's dealings with workers. It keeps to the worker of each shard that made the offers."""

import logging
import random
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait

from shardsched.db.claims.provisional import HOLD_SECONDS
from shardsched.db.services.worker_registrations import LiveWorker
from shardsched.model.decision import Failed, Refused
from shardsched.model.errors import ErrorCode, SchedulerError, Unreachable
from shardsched.model.queue.proposals import Proposal, ProposeRequest, ProposeResponse
from shardsched.router.dispatch.worker_client import WorkerClient
from shardsched.router.dispatch.worker_registry import WorkerRegistry

LOG = logging.getLogger(__name__)


class ProposalClient:
    def __init__(self, workers: WorkerClient, directory: WorkerRegistry, timeout: float) -> None:
        self._workers, self._directory, self._timeout = workers, directory, timeout
        self._asked: dict[str, LiveWorker] = {}

    def names(self) -> dict[str, str]:
        return {shard: worker.name for shard, worker in self._asked.items()}

    def propose(self, shard: str, ask: ProposeRequest) -> ProposeResponse:
        """An offer claims nothing, so another worker can be asked without a fence."""
        failure = Failed(ErrorCode.SHARD_UNAVAILABLE, f"the shard {shard} has no live worker", shard)
        if not self._directory.live_workers(shard):
            self._directory.refresh([shard])
        deadline, live = time.monotonic() + self._timeout, self._directory.live_workers(shard)
        for worker in random.sample(live, len(live)):
            try:
                self._asked[shard] = worker
                return self._workers.propose(worker, ask)
            except Unreachable as error:
                LOG.warning("The worker %s of shard %s made the queue no offer: %s", worker.name, shard, error)
                self._directory.mark_suspect(worker)
                failure = Failed(ErrorCode.DEADLINE_EXCEEDED, f"the shard {shard} made no offer: {error}", shard)
            except Exception as error:
                LOG.exception("The worker %s of shard %s failed on queued requests", worker.name, shard)
                message = f"a worker of the shard {shard} failed: {error}".splitlines()[0]
                failure = Failed(ErrorCode.INTERNAL_ERROR, message, shard)
            if time.monotonic() > deadline:
                break
        return ProposeResponse([Proposal(refusal=failure)] * len(ask.bids))

    def bind(self, shard_of: Mapping[str, str], renew: Callable[[], object]) -> dict[str, Refused | Failed]:
        """The pledges that did not succeed. `renew` keeps their provisional claims meanwhile."""

        def bind_in(shard: str) -> dict[str, Refused | Failed]:
            pledges = [token for token, its in shard_of.items() if its == shard]
            try:
                return self._workers.bind(self._asked[shard], pledges, self._timeout)
            except SchedulerError as error:
                return dict.fromkeys(pledges, Failed.of(error, shard))

        shards = set(shard_of.values())
        with ThreadPoolExecutor(len(shards), "bind") as pool:
            calls = [pool.submit(bind_in, shard) for shard in shards]
            while wait(calls, HOLD_SECONDS / 5).not_done:
                renew()
        return {token: ending for call in calls for token, ending in call.result().items()}

    def conclude(self, verdicts: Mapping[str, Mapping[str, bool]]) -> None:
        """A worker that is not told finds out from the ledger, once the time for claiming has passed."""
        for shard, placed in verdicts.items():
            try:
                self._workers.conclude(self._asked[shard], placed, self._timeout)
            except SchedulerError as error:
                LOG.warning("Cannot tell the shard %s what became of its offers: %s", shard, error)
