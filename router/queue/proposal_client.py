"""Calls workers during one attempt to place queued requests.

A worker is asked to propose hosts, then to run its binding plugins, and is finally told the outcome. After a worker
has proposed hosts, the later calls for its shard go to that worker.
"""

import logging
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from shardsched.db.services.worker_registrations import LiveWorker
from shardsched.model.decision import Failed, Refused
from shardsched.model.errors import SchedulerError
from shardsched.model.hosts.plan import ProvisionalToken
from shardsched.model.queue.proposals import BindRequest, Proposal, ProposeRequest, ProposeResponse
from shardsched.router.dispatch.dispatcher import Dispatcher

LOG = logging.getLogger(__name__)


class ProposalClient:
    def __init__(self, dispatcher: Dispatcher, timeout: float) -> None:
        self._dispatcher, self._workers, self._timeout = dispatcher, dispatcher.workers, timeout
        self._proposers: dict[str, LiveWorker] = {}

    def worker_names(self) -> dict[str, str]:
        return {shard: worker.name for shard, worker in self._proposers.items()}

    def propose(self, shard: str, message: ProposeRequest) -> ProposeResponse:
        def call(worker: LiveWorker, timeout: float) -> ProposeResponse:
            self._proposers[shard] = worker
            return self._workers.propose(worker, message, timeout)

        response = self._dispatcher.queue_for(shard).query(call, time.monotonic() + self._timeout)
        if isinstance(response, Failed):
            return ProposeResponse([Proposal(refusal=response)] * len(message.units))
        return response

    def bind(self, shard_of: Mapping[str, str], claims: list[ProvisionalToken]) -> dict[str, Refused | Failed]:
        """Have each shard run its binding plugins, and return the failures.

        `shard_of` and the result are keyed by binding token, which is a worker's id for a plan that it proposed.
        `claims` identifies the provisional claims of all these plans. The workers keep those claims from expiring.
        """

        def bind_in(shard: str) -> dict[str, Refused | Failed]:
            tokens = [token for token, token_shard in shard_of.items() if token_shard == shard]
            try:
                return self._workers.bind(self._proposers[shard], BindRequest(tokens, claims), self._timeout)
            except SchedulerError as error:
                return dict.fromkeys(tokens, Failed.of(error, shard))

        shards = set(shard_of.values())
        with ThreadPoolExecutor(len(shards), "bind") as pool:
            return {token: failure for failures in pool.map(bind_in, shards) for token, failure in failures.items()}

    def finish(self, outcomes: Mapping[str, Mapping[str, bool]]) -> None:
        """Tell workers which plans were placed. `outcomes` is keyed by shard, and then by binding token.

        If a call fails, that worker reads the outcome from the database after the plans' deadline has passed.
        """
        for shard, placed in outcomes.items():
            try:
                self._workers.finish(self._proposers[shard], placed, self._timeout)
            except SchedulerError as error:
                LOG.warning("Cannot tell the shard %s the outcome of its proposals: %s", shard, error)
