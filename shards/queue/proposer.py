"""What a worker does for the queue."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

from shardsched.db.ledger import Ledger
from shardsched.engine.framework.advisors import AdviceRequest, AdvisorResults
from shardsched.engine.framework.extension_points import Observer
from shardsched.model.decision import Failed, Placed, Refused
from shardsched.model.errors import PluginFailed, SchedulerError
from shardsched.model.queue.proposals import Proposal, ProposeRequest, ProposeResponse
from shardsched.model.request import Request
from shardsched.shards.queue.pending_bindings import PendingBindings
from shardsched.shards.queue.proposal_builder import ProposalBuilder
from shardsched.shards.state import ShardState

_ADVISORS_AT_ONCE = 32


class Proposer:
    """`turn` gives the worker's turn, `prepare` freshens its table for some requests, and `tell` its observers."""

    def __init__(
        self,
        shard: str,
        state: ShardState,
        ledger: Ledger,
        turn: Callable[[], AbstractContextManager[None]],
        prepare: Callable[[Sequence[Request]], None],
        tell: Callable[[Sequence[Observer], Request, Placed], None],
    ) -> None:
        self._shard, self._state, self._ledger, self._turn, self._prepare = shard, state, ledger, turn, prepare
        self._pledges = PendingBindings(shard, tell)

    def propose(self, ask: ProposeRequest) -> ProposeResponse:
        requests = [each for bid in ask.bids for each in (*bid.requests, *(plan.request for plan in bid.elsewhere))]
        counsel: dict[str, AdvisorResults] = {}
        failures: dict[str, Failed] = {}
        try:
            while True:
                with self._turn():
                    self._prepare(requests)
                    offering = ProposalBuilder(
                        self._shard, self._state, self._ledger.queue, self._pledges, ask, counsel
                    )
                    offers = offering.offers()
                    if not (questions := [each for each in offering.questions if each.request.id not in failures]):
                        return _with_failures(ask, offers, failures)
                    self._pledges.conclude({token: False for each in offers.offers if each for token in each.pledges})
                self._consult(questions, counsel, failures)
        except SchedulerError as error:
            return ProposeResponse([Proposal(refusal=Failed.of(error, self._shard))] * len(ask.bids))

    def bind(self, tokens: Sequence[str]) -> dict[str, Refused | Failed]:
        return self._pledges.bind(tokens)

    def conclude(self, placed: Mapping[str, bool]) -> None:
        with self._turn():
            self._pledges.conclude(placed)

    def conclude_overdue(self) -> None:
        if overdue := self._pledges.overdue():
            plans = {token: reservation.plan for token, reservation in overdue.items()}
            earlier = self._ledger.find_previous_results([plan.request for plan in plans.values()])
            pairs = zip(plans.items(), earlier, strict=True)
            self.conclude({token: answer == Placed(self._shard, plan.placements) for (token, plan), answer in pairs})

    def _consult(
        self, questions: Sequence[AdviceRequest], counsel: dict[str, AdvisorResults], failures: dict[str, Failed]
    ) -> None:
        def consult(question: AdviceRequest) -> None:
            name = question.request.id
            try:
                counsel[name] = question.ask(counsel.get(name))
            except PluginFailed as error:
                failures[name] = Failed.of(error, self._shard)

        with ThreadPoolExecutor(_ADVISORS_AT_ONCE, "advisor") as pool:
            list(pool.map(consult, questions))


def _with_failures(ask: ProposeRequest, offers: ProposeResponse, failures: Mapping[str, Failed]) -> ProposeResponse:
    for index, bid in enumerate(ask.bids if failures else ()):
        failure = next((failures[each.id] for each in bid.requests if each.id in failures), None)
        if failure and offers.offers[index] is None:
            offers.offers[index] = Proposal(refusal=failure)
    return offers
