"""Calls workers for one queue attempt. After a worker proposes hosts, later calls for its shard go to that worker."""

import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait

from shardsched.db.claims.provisional import PROVISIONAL_SECONDS
from shardsched.db.services.worker_registrations import LiveWorker
from shardsched.model.decision import Failed, Refused
from shardsched.model.errors import SchedulerError
from shardsched.model.queue.proposals import Proposal, ProposeRequest, ProposeResponse
from shardsched.router.dispatch.dispatcher import Dispatcher

LOG = logging.getLogger(__name__)


class ProposalClient:
    def __init__(self, dispatcher: Dispatcher, timeout: float) -> None:
        self._dispatcher, self._workers, self._timeout = dispatcher, dispatcher.workers, timeout
        self._proposers: dict[str, LiveWorker] = {}

    def worker_names(self) -> dict[str, str]:
        return {shard: worker.name for shard, worker in self._proposers.items()}

    def propose(self, shard: str, message: ProposeRequest) -> ProposeResponse:
        def call(worker: LiveWorker, _timeout: float) -> ProposeResponse:
            self._proposers[shard] = worker
            return self._workers.propose(worker, message)

        response = self._dispatcher.queue_for(shard).query(call, time.monotonic() + self._timeout)
        if isinstance(response, Failed):
            return ProposeResponse([Proposal(refusal=response)] * len(message.units))
        return response

    def bind(self, shard_of: Mapping[str, str], renew: Callable[[], object]) -> dict[str, Refused | Failed]:
        """Run the binding plugins and return the failures by token. `renew` keeps the provisional claims alive."""

        def bind_in(shard: str) -> dict[str, Refused | Failed]:
            tokens = [token for token, token_shard in shard_of.items() if token_shard == shard]
            try:
                return self._workers.bind(self._proposers[shard], tokens, self._timeout)
            except SchedulerError as error:
                return dict.fromkeys(tokens, Failed.of(error, shard))

        shards = set(shard_of.values())
        with ThreadPoolExecutor(len(shards), "bind") as pool:
            calls = [pool.submit(bind_in, shard) for shard in shards]
            while wait(calls, PROVISIONAL_SECONDS / 5).not_done:
                renew()
        return {token: failure for call in calls for token, failure in call.result().items()}

    def finish(self, outcomes: Mapping[str, Mapping[str, bool]]) -> None:
        """Tell workers which plans were placed. A worker that is not told reads the ledger after the deadline."""
        for shard, placed in outcomes.items():
            try:
                self._workers.finish(self._proposers[shard], placed, self._timeout)
            except SchedulerError as error:
                LOG.warning("Cannot tell the shard %s the outcome of its proposals: %s", shard, error)
