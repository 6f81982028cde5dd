"""A worker: refresh, decide, commit, and again for whatever lost a race."""

import logging
import random
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from shardsched.api.decision import Decision, Failed, Placed, Refused, ShardTrial
from shardsched.api.errors import Conflict, PluginFailed, SchedulerError, Unreachable
from shardsched.api.fleet import Delta, Plan
from shardsched.api.history import Grounds, encode_note, ids_of
from shardsched.api.quotas import Budget, over_quota
from shardsched.api.request import Request
from shardsched.api.rpc import Answers, Batch, Family
from shardsched.conf.settings import Settings
from shardsched.db.claim_rows import AlreadyAnswered
from shardsched.db.claiming import Authority, AuthorityLapsed
from shardsched.db.ledger import Ledger
from shardsched.shards.metrics import WorkerMetrics
from shardsched.shards.state import ShardState

LOG = logging.getLogger(__name__)

# After this many rounds in a row that answer nothing, the rest go back to the router, which minds their deadlines.
_FRUITLESS_ROUNDS = 20
_BACKOFF_SECONDS = 0.002
# For the metrics: what became of an attempt that did not end in a claim of its own.
_RESULTS = {Placed: "placed", Refused: "refused", Failed: "error", type(None): "redone"}


class _Progress:
    """How far a batch has come, by each request's index in it."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.answers: dict[int, Decision] = {}
        self.attempts: Counter[int] = Counter()
        self.grounds: dict[int, tuple[Grounds, ...]] = {}

    def pending(self) -> dict[int, Request]:
        return {index: request for index, request in enumerate(self.batch.requests) if index not in self.answers}

    def result(self) -> Answers:
        indexes = range(len(self.batch.requests))
        notes = [encode_note((self.attempts[at], self.grounds.get(at, ()))) for at in indexes if self.batch.noted]
        return Answers([self.answers.get(index) for index in indexes], notes)


class Worker:
    """Handles one batch at a time, from whichever thread brings it."""

    def __init__(self, shard: str, ledger: Ledger, settings: Settings) -> None:
        self.shard, self.settings = shard, settings
        self._ledger = ledger
        self._metrics = WorkerMetrics()
        self._state = ShardState(shard, ledger.view(shard), settings.rules, self._metrics.stopwatch)
        self._turn = threading.Lock()
        self._busy_since: float | None = None
        self._state.refresh()
        self.lease = ledger.leases.acquire(shard, settings.host)

    @property
    def busy_seconds(self) -> float:
        """How long the work in hand has taken so far."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def reconfigure(self, settings: Settings) -> None:
        self.settings = settings
        self._state.reconfigure(settings.rules)

    def schedule(self, batch: Batch) -> Answers:
        progress = _Progress(batch)
        with self._working():
            try:
                self._decide_all(progress)
            except AuthorityLapsed:
                LOG.info(
                    "Handing back requests %s: recalled or past their deadline", ids_of(progress.pending().values())
                )
            except Unreachable as error:
                LOG.warning("Handing back requests %s: %s", ids_of(progress.pending().values()), error)
        if LOG.isEnabledFor(logging.DEBUG):
            for index, answer in progress.answers.items():
                LOG.debug("Request %r, in attempt %d: %r", batch.requests[index].id, progress.attempts[index], answer)
        return progress.result()

    def metrics(self) -> list[Family]:
        """Takes no turn, so that it answers while the worker is busy or stuck."""
        self._metrics.table_nodes.set(len(self._state.hosts))
        self._metrics.table_age.set(time.monotonic() - self._state.refreshed_at)
        return self._metrics.families()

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

    def _decide_all(self, progress: _Progress) -> None:
        pending = progress.pending()
        attempt = fruitless = 0
        while pending and fruitless < _FRUITLESS_ROUNDS:
            if fruitless:
                time.sleep(random.uniform(0, _BACKOFF_SECONDS * fruitless))
            progress.attempts.update(pending.keys())
            started, results = time.monotonic(), Counter[str]()
            try:
                self._round(pending, progress, attempt, results)
            finally:
                results["handed_back"] = len(pending) - results.total()
                self._metrics.attempted(results, time.monotonic() - started)
            before, pending = len(pending), progress.pending()
            attempt, fruitless = attempt + 1, 0 if len(pending) < before else fruitless + 1

    def _round(self, pending: dict[int, Request], progress: _Progress, attempt: int, results: Counter[str]) -> None:
        batch, answers = progress.batch, progress.answers
        self._prepare(list(pending.values()))
        budget = self._ledger.budget(batch.quotas)
        outcomes = {index: self._decide(index, progress, attempt, budget) for index in pending}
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
                answers[index], progress.grounds[index] = Placed(self.shard, outcome.placements), outcome.grounds
            else:
                any_lost = True
                results["lost_race"] += index not in unsure
        results["placed"] = len(committed)
        # A repeat gets its first answer even if it would not fit a second time.
        earlier = self._ledger.recall([pending[index] for index in unsure])
        for (index, refusal), answer in zip(unsure.items(), earlier, strict=True):
            if decision := answer or refusal:
                answers[index] = decision
            results["repeated" if isinstance(answer, Placed) else _RESULTS[type(decision)]] += 1

    def _decide(self, index: int, progress: _Progress, attempt: int, budget: Budget) -> Plan | Decision:
        request = progress.batch.requests[index]
        if objection := budget.objection([request]):
            return over_quota(self.shard, len(self._state.hosts), objection)
        self._metrics.deciding()
        try:
            engine = self._state.engine
            engine.notes_grounds = progress.batch.noted
            outcome = engine.decide(request, attempt)
        except Conflict as error:
            return Failed.of(error, self.shard)
        except PluginFailed as error:
            LOG.exception("Request %r: %s", request.id, error)
            return Failed.of(error, self.shard)
        if isinstance(outcome, Plan) and request.terms and request.terms.claim == "none":
            engine.withdraw(outcome)
            progress.grounds[index] = outcome.grounds
            return Placed(self.shard, outcome.placements)
        if isinstance(outcome, Plan):
            budget.spend([request])
        return outcome

    def _commit(self, plans: dict[int, Plan], batch: Batch) -> set[int]:
        """Say which plans the ledger accepted. Whatever happens, the others no longer count in the table."""
        if not plans:
            return set()
        state, lease = self._state, self.lease
        committed: set[int] = set()
        try:
            authority = Authority(lease, batch.epoch, batch.deadline, state.view.head_of(lease.name), batch.quotas)
            verdict = self._ledger.claim(list(plans.values()), authority)
            committed = {index for index, accepted in zip(plans, verdict.accepted, strict=True) if accepted}
        finally:
            for index in plans.keys() - committed:
                state.engine.withdraw(plans[index])
        state.hosts.apply(Delta(usage=verdict.usage))
        if committed:
            state.view.skip_own(lease.name)
        return committed
