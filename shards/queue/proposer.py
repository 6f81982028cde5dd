"""Proposes hosts for queued requests, and learns which proposals were placed. This code runs in the worker."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

from shardsched.db.ledger import Ledger
from shardsched.engine.framework.advice_results import AdviceRequest
from shardsched.model.decision import Failed, Placed
from shardsched.model.errors import SchedulerError
from shardsched.model.queue.proposals import Proposal, ProposeRequest, ProposeResponse
from shardsched.model.requests.request import Request
from shardsched.shards.advice import CollectedAdvice, decide_with_advice
from shardsched.shards.queue.pending_bindings import PendingBindings
from shardsched.shards.queue.proposal_builder import ProposalBuilder
from shardsched.shards.state.shard_state import ShardState

# The share of a `propose` call's time that the search for hosts may take. The rest is left for the reply, and for
# claiming the hosts that the search found in time.
_SEARCH_SHARE = 0.75


class Proposer:
    """Serves the queue's calls to one worker.

    `lock` takes the worker's lock, and `prepare` refreshes the worker's copy of the hosts. The queue asks for one
    proposal per "unit", which is a single request or a gang.
    """

    def __init__(
        self,
        state: ShardState,
        ledger: Ledger,
        lock: Callable[[], AbstractContextManager[None]],
        prepare: Callable[[Sequence[Request]], None],
        bindings: PendingBindings,
    ) -> None:
        self._shard, self._state, self._ledger = state.shard, state, ledger
        self._lock, self._prepare, self._bindings = lock, prepare, bindings
        self._preemptible = ledger.queue.preemptible_cache(state.shard)

    def propose(self, message: ProposeRequest) -> ProposeResponse:
        units, stop_at = message.units, time.monotonic() + _SEARCH_SHARE * message.seconds
        requests: list[Request] = []
        for unit in units:
            requests += [*unit.requests, *(plan.request for plan in unit.other_shard_plans)]
        new_requests = [request for unit in units if unit.is_new for request in unit.requests]

        def attempt(advice: CollectedAdvice) -> tuple[ProposeResponse, Sequence[AdviceRequest]]:
            with self._lock():
                self._prepare(requests)
                while new_requests:
                    self._state.record_request_type(new_requests.pop(0))
                builder = ProposalBuilder(
                    self._state, self._ledger.queue, self._preemptible, self._bindings, message, advice.results
                )
                response = builder.build(stop_at)
                if needed := [each for each in builder.advice_requests if each.request.id not in advice.failures]:
                    # The attempt is repeated with the advisors' answers, so unreserve what this one has reserved.
                    tokens = (token for each in response.proposals if each for token in each.binding_tokens)
                    self._bindings.finish(dict.fromkeys(tokens, False))
                return response, needed

        try:
            response, failures = decide_with_advice(attempt)
        except SchedulerError as error:
            return ProposeResponse([Proposal(refusal=Failed.of(error, self._shard))] * len(units))
        if failures:
            for index, unit in enumerate(units):
                failure = next((failures[request.id] for request in unit.requests if request.id in failures), None)
                if failure and response.proposals[index] is None:
                    response.proposals[index] = Proposal(refusal=Failed.of(failure, self._shard))
        return response

    def finish(self, placed: Mapping[str, bool]) -> None:
        """Finish earlier proposals. `placed` says, by binding token, whether each plan was placed."""
        with self._lock():
            self._bindings.finish(placed)

    def finish_overdue(self) -> None:
        """Finish the proposals whose outcome the router never reported, by reading the outcome from the database."""
        if plans := self._bindings.overdue_plans():
            previous_results = self._ledger.find_previous_results([plan.request for plan in plans.values()])
            pairs = zip(plans.items(), previous_results, strict=True)
            self.finish({token: result == Placed(self._shard, plan.placements) for (token, plan), result in pairs})
