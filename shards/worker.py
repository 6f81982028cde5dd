"""A worker: refresh, decide, commit, and again for whatever lost a race. What must wait goes to the siding."""

import logging
import random
import secrets
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import msgspec

from shardsched.conf.settings import Settings
from shardsched.db.claims.commit import FencingToken, StaleFencingToken
from shardsched.db.claims.insert import AlreadyAnswered
from shardsched.db.claims.optimistic import OptimisticClaim, Outdated
from shardsched.db.ledger import Ledger
from shardsched.engine.framework.advisors import AdviceNeeded, AdviceRequest, AdvisorResults
from shardsched.engine.framework.cycle import Engine
from shardsched.model.batching import leading_batch
from shardsched.model.decision import Decision, Failed, InProgress, Placed, Refused, ShardTrial
from shardsched.model.errors import Conflict, InvalidInput, Overloaded, PluginFailed, SchedulerError, Unreachable
from shardsched.model.fleet import Plan, ProvisionalToken, ShardDelta
from shardsched.model.history import ids_of
from shardsched.model.quotas import Quotas, QuotaUsage, over_quota
from shardsched.model.request import Request
from shardsched.rpc.protocol import BatchRequest, BatchResponse, MetricFamily
from shardsched.shards.binding.binding_cycle import BindingCycle
from shardsched.shards.binding.observers import ObserverRunner
from shardsched.shards.binding.waiting_requests import WaitingRequests
from shardsched.shards.daemon_sets import DaemonSetController
from shardsched.shards.job import Job, answers_of, quotas_of
from shardsched.shards.metrics import WorkerMetrics
from shardsched.shards.queue.proposer import Proposer
from shardsched.shards.state import ShardState

LOG = logging.getLogger(__name__)

# After this many rounds in a row that answer nothing, the rest go back to the router, which minds their deadlines.
_FRUITLESS_ROUNDS = 20
_BACKOFF_SECONDS = 0.002
# For the metrics: what became of an attempt that did not end in a claim of its own.
_RESULTS = {Placed: "placed", Refused: "refused", Failed: "error", type(None): "redone"}


class Worker:
    """Handles one batch at a time, from whichever thread brings it."""

    def __init__(self, shard: str, ledger: Ledger, settings: Settings) -> None:
        self.shard, self.settings = shard, settings
        self._ledger, self._rolls = ledger, ledger.rolls()
        self._metrics = WorkerMetrics()
        self._state = ShardState(shard, ledger.view(shard), settings.rules, self._metrics.stopwatch)
        self._daemons = DaemonSetController(shard, ledger, self._state)
        self._turn = threading.Lock()
        self._busy_since: float | None = None
        self._state.refresh()
        self.lease = ledger.leases.acquire(shard, settings.host)
        self.siding = WaitingRequests(self, ledger)
        self._observing = ObserverRunner(self._metrics.unobserved)
        self.proposer = Proposer(shard, self._state, ledger, self._working, self._prepare, self._observing.tell)

    @property
    def busy_seconds(self) -> float:
        """How long the work in hand has taken so far."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def reconfigure(self, settings: Settings) -> None:
        self._state.reconfigure(settings.rules)
        self.settings = settings

    def schedule(self, batch: BatchRequest) -> BatchResponse:
        may_wait = batch.may_wait and self.siding.has_room
        deadlines = batch.deadlines or (batch.deadline,) * len(batch.requests)
        jobs = [
            Job(request, batch, deadline, may_wait) for request, deadline in zip(batch.requests, deadlines, strict=True)
        ]
        self._work_on(jobs)
        self.ended(jobs)
        return answers_of(jobs, self.siding.take(jobs))

    def resume(self, jobs: Sequence[Job]) -> None:
        """Decide again what comes back from the siding, which may be of many batches."""
        for epoch in {job.batch.epoch for job in jobs}:
            left = [job for job in jobs if job.batch.epoch == epoch]
            while left:
                count = leading_batch(job.request for job in left)
                self._work_on(left[:count])
                left = left[count:]

    def unreserve(self, jobs: Sequence[Job]) -> None:
        with self._working():
            for job in jobs:
                job.unreserve()

    def ended(self, jobs: Sequence[Job]) -> None:
        """Tell of those that have an answer."""
        logged = LOG.isEnabledFor(logging.DEBUG)
        if not logged and not any(lineup.observers for lineup in self._state.all_built().values()):
            return
        for job in jobs:
            if job.answer:
                LOG.debug("Request %r, in attempt %d: %r", job.request.id, job.attempts, job.answer)
                if (lineup := self._state.built(job.request.profile)) and lineup.observers:
                    self._observing.tell(lineup.observers, job.request, job.answer)

    def metrics(self) -> list[MetricFamily]:
        """Takes no turn, so that it answers while the worker is busy or stuck."""
        self._metrics.table_nodes.set(len(self._state.hosts))
        self._metrics.table_age.set(time.monotonic() - self._state.refreshed_at)
        self._metrics.deferred.set(len(self.siding))
        return self._metrics.families(self._state.all_built())

    def count_lapsed(self, claims: int) -> None:
        self._metrics.lapsed.inc(claims)

    def explain(self, request: Request) -> ShardTrial | Failed:
        counsel: AdvisorResults | None = None
        try:
            while True:
                try:
                    with self._working():
                        self._prepare([request])
                        return self._state.engine(request.profile).explain(request, counsel)
                except AdviceNeeded as unasked:
                    counsel = unasked.question.ask(counsel)
        except SchedulerError as error:
            return Failed.of(error, self.shard)

    def catch_up(self) -> None:
        """Refresh if idle, so that the next request does not pay for all that happened meanwhile."""
        if not self._turn.locked():
            with self._working(), suppress(StaleFencingToken):
                self._state.refresh()
                self._daemons.place(self.settings.router, self.lease, self._decide_own)

    def close(self) -> None:
        self._observing.close()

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
        self._rolls = self._ledger.rolls(self._rolls)
        members = self._ledger.members(requests, self._rolls)
        self._state.hosts.set_groups(members)
        self._state.hosts.set_census(self._ledger.census(requests, members, self._rolls))

    def _work_on(self, jobs: list[Job]) -> None:
        """The jobs must be one batch, under one epoch."""
        with self._working():
            try:
                self._decide_all(jobs)
            except StaleFencingToken:
                LOG.info("Handing back requests %s: recalled or past their deadline", _ids(_pending(jobs)))
            except Unreachable as error:
                LOG.warning("Handing back requests %s: %s", _ids(_pending(jobs)), error)
            except Exception:
                # The siding will not get them, so whatever they hold lapses.
                for job in jobs:
                    job.detour = None
                raise
            finally:
                for job in _pending(jobs):
                    job.unreserve()

    def _decide_own(self, batch: BatchRequest) -> Sequence[Decision | None]:
        """Requests of the worker's own making, within the turn that it has. Nobody collects those that must wait."""
        jobs = [Job(request, batch, batch.deadline, self.siding.has_room) for request in batch.requests]
        try:
            self._decide_all(jobs)
        finally:
            for job in _pending(jobs):
                job.unreserve()
        self.ended(jobs)
        return answers_of(jobs, self.siding.take(jobs)).decisions

    def _decide_all(self, pending: list[Job]) -> None:
        if len(pending) == 1 and self._place_unrefreshed(pending[0]):
            return
        attempt = fruitless = 0
        while pending and fruitless < _FRUITLESS_ROUNDS:
            if fruitless:
                time.sleep(random.uniform(0, _BACKOFF_SECONDS * fruitless))
            started, results = time.monotonic(), Counter[str]()
            try:
                self._round(pending, attempt, results)
            finally:
                results["handed_back"] = len(pending) - results.total()
                self._metrics.attempted(results, time.monotonic() - started)
            before, pending = len(pending), _pending(pending)
            attempt, fruitless = attempt + 1, 0 if len(pending) < before else fruitless + 1

    def _place_unrefreshed(self, job: Job) -> bool:
        """In a quiet shard, the claim can check that the table was fresh. Any outcome but a placement is dropped."""
        request, state, started = job.request, self._state, time.monotonic()
        reads_more = request.group or request.has_neighbours or request.change or request.terms or job.batch.quotas
        if reads_more or len(request.instances) > 1 or self._daemons.is_minding:
            return False
        if not ((lineup := state.built(request.profile)) and lineup.is_discreet and state.presume_fresh()):
            return False
        if not isinstance(plan := self._decide(job, 0, QuotaUsage({}, {})), Plan):
            return False
        try:
            self._commit({job: plan}, {}, state.presumption(plan))
        except (Outdated, AlreadyAnswered):
            return False
        job.answer, job.grounds, job.attempts = Placed(self.shard, plan.placements), plan.grounds, job.attempts + 1
        self._metrics.attempted({"placed": 1}, time.monotonic() - started)
        return True

    def _round(self, pending: list[Job], attempt: int, results: Counter[str]) -> None:
        for job in pending:
            job.attempts += 1
        self._prepare([job.request for job in pending])
        # First, so that a host which has just joined is not filled before it has its daemons.
        if self._daemons.place(self.settings.router, self.lease, self._decide_own):
            self._prepare([job.request for job in pending])
        budget = self._ledger.budget(quotas := quotas_of(pending))
        outcomes = {job: self._decide(job, attempt, budget) for job in self._to_decide(pending, results)}
        try:
            committed = self._commit({job: plan for job, plan in outcomes.items() if isinstance(plan, Plan)}, quotas)
            unsure: dict[Job, Decision | AdviceRequest | None] = {}
        except AlreadyAnswered:
            committed, unsure = set(), dict.fromkeys(outcomes)
        any_lost = False
        for job, outcome in outcomes.items():
            if not isinstance(outcome, Plan):
                # A refusal that counted on a plan which then lost may not be true.
                unsure[job] = None if any_lost and isinstance(outcome, Refused | Placed | Failed) else outcome
            elif job not in committed:
                any_lost = True
                results["lost_race"] += job not in unsure
            elif outcome.holder:
                job.detour, job.grounds = job.reservation, outcome.grounds
                results["deferred"] += 1
            else:
                job.answer, job.grounds = Placed(self.shard, outcome.placements), outcome.grounds
                results["placed"] += 1
        # A repeat gets its first answer even if it would not fit a second time.
        earlier = self._ledger.find_previous_results([job.request for job in unsure])
        for (job, own), answer in zip(unsure.items(), earlier, strict=True):
            results[_conclude(job, answer, own)] += 1

    def _to_decide(self, pending: list[Job], results: Counter[str]) -> list[Job]:
        """The jobs in their order, less the repeats that would otherwise reach plugins with effects of their own."""
        lineups = {profile: self._state.lineup(profile) for profile in {job.request.profile for job in pending}}
        if wary := {profile for profile, lineup in lineups.items() if lineup and lineup.reaches_out}:
            asked = [job for job in pending if job.request.profile in wary]
            for job, answer in zip(
                asked, self._ledger.find_previous_results([job.request for job in asked]), strict=True
            ):
                if answer:
                    results[_conclude(job, answer, None)] += 1
            pending = _pending(pending)
        if (own := self._state.lineup()) and own.queue_orders:
            try:
                return own.in_order(pending, lambda job: job.request)
            except PluginFailed as error:
                LOG.exception("Deciding requests %s in the order of their arrival: %s", _ids(pending), error)
        return pending

    def _decide(self, job: Job, attempt: int, budget: QuotaUsage) -> Plan | Decision | AdviceRequest:
        request = job.request
        if objection := budget.objection([request]):
            return over_quota(self.shard, len(self._state.hosts), objection)
        self._metrics.deciding()
        try:
            engine = self._state.engine(request.profile)
            engine.notes_grounds = job.batch.with_details
            outcome = engine.decide(request, attempt, job.counsel)
            if isinstance(outcome, Plan) and request.terms and request.terms.claim == "none":
                engine.withdraw(outcome)
                job.grounds = outcome.grounds
                return Placed(self.shard, outcome.placements)
            if engine.lineup.follows_picks and isinstance(outcome, Plan):
                outcome = self._reserve(job, engine, outcome)
        except AdviceNeeded as unasked:
            return unasked.question if job.may_wait else Failed.of(self._no_room(), self.shard)
        except (Conflict, InvalidInput, Overloaded) as error:
            return Failed.of(error, self.shard)
        except PluginFailed as error:
            LOG.exception("Request %r: %s", request.id, error)
            return Failed.of(error, self.shard)
        if isinstance(outcome, Plan):
            budget.spend([request])
        return outcome

    def _reserve(self, job: Job, engine: Engine, plan: Plan) -> Plan | Refused:
        """Unless it gives a plan, the one that it was given is withdrawn."""
        outcome: Plan | Refused | None = None
        try:
            job.reservation = reservation = BindingCycle(self.shard, engine.lineup, plan)
            if reservation.is_slow:
                if not job.may_wait:
                    raise self._no_room()
                holder = ProvisionalToken(secrets.token_hex(16), job.request.instances, job.deadline)
                reservation.plan = msgspec.structs.replace(plan, holder=holder)
            outcome = reservation.reserve() or reservation.plan
            return outcome
        finally:
            if not isinstance(outcome, Plan):
                engine.withdraw(plan)
                job.unreserve()

    def _no_room(self) -> Overloaded:
        return Overloaded(f"the shard {self.shard} has too many requests that wait for plugins; try again later")

    def _commit(self, plans: dict[Job, Plan], quotas: Quotas, presumed: OptimisticClaim | None = None) -> set[Job]:
        """Say which plans the ledger accepted. Whatever happens, the others no longer count in the table."""
        if not plans:
            return set()
        state, lease = self._state, self.lease
        committed: set[Job] = set()
        try:
            epoch, deadline = next(iter(plans)).batch.epoch, min(job.deadline for job in plans)
            authority = FencingToken(lease, epoch, deadline, state.view.head_of(lease.name), quotas)
            verdict = self._ledger.claim(list(plans.values()), authority, self._rolls, presumed)
            committed = {job for job, accepted in zip(plans, verdict.accepted, strict=True) if accepted}
        finally:
            for job in plans.keys() - committed:
                state.engine(job.request.profile).withdraw(plans[job])
                job.unreserve()
        state.hosts.apply(ShardDelta(usage=verdict.usage))
        if committed:
            state.view.skip_own(lease.name)
        return committed


def _pending(jobs: Sequence[Job]) -> list[Job]:
    return [job for job in jobs if job.answer is None and job.detour is None]


def _ids(jobs: Sequence[Job]) -> str:
    return ids_of(job.request for job in jobs)


def _conclude(job: Job, earlier: Placed | Failed | None, own: Decision | AdviceRequest | None) -> str:
    """Give a job that claimed nothing the ledger's answer, or else its own outcome, and name that for the metrics."""
    outcome = earlier or own
    if isinstance(outcome, AdviceRequest) or (isinstance(outcome, InProgress) and job.may_wait):
        job.detour = outcome
        return "deferred"
    job.answer = outcome
    return "repeated" if isinstance(earlier, Placed) else _RESULTS.get(type(outcome), "error")
