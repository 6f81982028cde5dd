"""A worker: refresh, decide, commit, and again for whatever lost a race."""

import logging
import random
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from shardsched.api.decision import Decision, Failed, Placed, ShardTrial
from shardsched.api.errors import Conflict, PluginFailed, SchedulerError, Unreachable
from shardsched.api.fleet import Delta, Plan
from shardsched.api.request import Request
from shardsched.api.rpc import Answers, Batch
from shardsched.conf.settings import Settings
from shardsched.db.claim_rows import AlreadyAnswered
from shardsched.db.claiming import Authority, AuthorityLapsed
from shardsched.db.ledger import Ledger
from shardsched.shards.state import ShardState

LOG = logging.getLogger(__name__)

# After this many rounds in a row that answer nothing, the rest go back to the router, which minds their deadlines.
_FRUITLESS_ROUNDS = 20
_BACKOFF_SECONDS = 0.002


class Worker:
    """Handles one batch at a time, from whichever thread brings it."""

    def __init__(self, shard: str, ledger: Ledger, settings: Settings) -> None:
        self.shard = shard
        self._ledger = ledger
        self._state = ShardState(shard, ledger.view(shard), settings.rules)
        self._turn = threading.Lock()
        self._busy_since: float | None = None
        self._state.refresh()
        self.lease = ledger.leases.acquire(shard, settings.host)

    @property
    def busy_seconds(self) -> float:
        """How long the work in hand has taken so far."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def schedule(self, batch: Batch) -> Answers:
        answers: dict[int, Decision] = {}
        with self._working():
            try:
                self._decide_all(batch, answers)
            except AuthorityLapsed:
                LOG.info("Handing back work that was recalled or is past its deadline")
            except Unreachable as error:
                LOG.warning("Handing work back: %s", error)
        return [answers.get(index) for index in range(len(batch.requests))]

    def explain(self, request: Request) -> ShardTrial | Failed:
        with self._working():
            try:
                self._prepare([request])
                return self._state.engine.explain(request)
            except SchedulerError as error:
                return Failed.of(error, self.shard)

    def catch_up(self) -> None:
        """Refresh if idle, so that the next request does not pay for all that happened meanwhile."""
        if not self._turn.locked():
            with self._working():
                self._state.refresh()

    @contextmanager
    def _working(self) -> Iterator[None]:
        with self._turn:
            self._busy_since = time.monotonic()
            try:
                yield
            finally:
                self._busy_since = None

    def _prepare(self, requests: Sequence[Request]) -> None:
        """Read the ledger after the requests arrived, which is what makes a refusal true."""
        self._state.refresh()
        self._state.hosts.set_groups(self._ledger.members(requests))

    def _decide_all(self, batch: Batch, answers: dict[int, Decision]) -> None:
        pending = dict(enumerate(batch.requests))
        attempt = fruitless = 0
        while pending and fruitless < _FRUITLESS_ROUNDS:
            if fruitless:
                time.sleep(random.uniform(0, _BACKOFF_SECONDS * fruitless))
            before = len(answers)
            self._round(pending, batch, attempt, answers)
            pending = {index: request for index, request in pending.items() if index not in answers}
            attempt, fruitless = attempt + 1, 0 if len(answers) > before else fruitless + 1

    def _round(self, pending: dict[int, Request], batch: Batch, attempt: int, answers: dict[int, Decision]) -> None:
        self._prepare(list(pending.values()))
        outcomes = {index: self._decide(request, attempt) for index, request in pending.items()}
        try:
            committed = self._commit({index: plan for index, plan in outcomes.items() if isinstance(plan, Plan)}, batch)
            unsure: dict[int, Decision | None] = {}
        except AlreadyAnswered:
            committed, unsure = set(), dict.fromkeys(pending)
        any_lost = False
        for index, outcome in outcomes.items():
            if not isinstance(outcome, Plan):
                # A refusal that counted on a plan which then lost may not be true.
                unsure[index] = None if any_lost else outcome
            elif index in committed:
                answers[index] = Placed(self.shard, outcome.placements)
            else:
                any_lost = True
        # A repeat gets its first answer even if it would not fit a second time.
        earlier = self._ledger.recall([pending[index] for index in unsure])
        for (index, refusal), answer in zip(unsure.items(), earlier, strict=True):
            if decision := answer or refusal:
                answers[index] = decision

    def _decide(self, request: Request, attempt: int) -> Plan | Decision:
        try:
            outcome = self._state.engine.decide(request, attempt)
        except Conflict as error:
            return Failed.of(error, self.shard)
        except PluginFailed as error:
            LOG.exception("Request %r: %s", request.id, error)
            return Failed.of(error, self.shard)
        if isinstance(outcome, Plan) and request.terms and request.terms.claim == "none":
            self._state.engine.withdraw(outcome)
            return Placed(self.shard, outcome.placements)
        return outcome

    def _commit(self, plans: dict[int, Plan], batch: Batch) -> set[int]:
        """Say which plans the ledger accepted. Whatever happens, the others no longer count in the table."""
        if not plans:
            return set()
        state, lease = self._state, self.lease
        committed: set[int] = set()
        try:
            authority = Authority(lease, batch.epoch, batch.deadline, state.view.head_of(lease.name))
            verdict = self._ledger.claim(list(plans.values()), authority)
            committed = {index for index, accepted in zip(plans, verdict.accepted, strict=True) if accepted}
        finally:
            for index in plans.keys() - committed:
                state.engine.withdraw(plans[index])
        state.hosts.apply(Delta(usage=verdict.usage))
        if committed:
            state.view.skip_own(lease.name)
        return committed
