"""A shard's worker. For each batch of requests, it refreshes the host table, chooses hosts and commits the claims.

If a claim fails because another commit came first (a "lost race"), the worker decides that request again. Most
batches commit without the worker's lock, so the next can be decided meanwhile. See `shards.state.assumed_plans`.
"""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress

from shardsched.concurrency.retry import Backoff
from shardsched.conf.settings import Settings
from shardsched.constraints.registry import dependencies_of
from shardsched.db.claims.commit import StaleFencingToken
from shardsched.db.claims.insert import AlreadyAnswered
from shardsched.db.claims.optimistic import OptimisticClaim, StaleCopy
from shardsched.db.ledger import Ledger
from shardsched.engine.framework.advice_results import AdviceNeeded, AdviceRequest
from shardsched.model.decision import Decision, Failed, ShardTrial
from shardsched.model.errors import (
    Conflict,
    PluginFailed,
    SchedulerError,
    Unreachable,
)
from shardsched.model.hosts.plan import Plan
from shardsched.model.quotas import Quotas, QuotaUsage
from shardsched.model.reports.history import ids_of
from shardsched.model.requests.batching import count_that_fits_one_batch
from shardsched.model.requests.request import Request
from shardsched.rpc.protocol import BatchRequest, BatchResponse, MetricFamily
from shardsched.shards.advice import CollectedAdvice, decide_with_advice
from shardsched.shards.binding.claim_renewer import ClaimRenewer
from shardsched.shards.binding.observers import ObserverRunner
from shardsched.shards.daemon_sets import DaemonSetController
from shardsched.shards.jobs.job import Job, build_response, quotas_of
from shardsched.shards.jobs.job_decider import JobDecider, Outcome
from shardsched.shards.jobs.plan_committer import PlanCommitter
from shardsched.shards.jobs.uncommitted import finish_repeats, finish_uncommitted, may_rely_on_earlier_plans
from shardsched.shards.jobs.waiting_requests import WaitingRequests
from shardsched.shards.metrics import WorkerMetrics
from shardsched.shards.queue.pending_bindings import PendingBindings
from shardsched.shards.queue.proposer import Proposer
from shardsched.shards.state.assumed_plans import AssumedBatch
from shardsched.shards.state.batch_state_reader import BatchStateReader
from shardsched.shards.state.framework_cache import FrameworkCache
from shardsched.shards.state.shard_state import ShardState
from shardsched.shards.state.time_limit import TimeLimit
from shardsched.shards.state.worker_lock import WorkerLock

LOG = logging.getLogger(__name__)

# After this many rounds in a row without a decision, the remaining requests are returned to the router, which
# enforces their deadlines.
_MAX_ROUNDS_WITHOUT_PROGRESS = 20
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.002, 0.02


class Worker:
    """Decides and commits each batch on the thread that delivers it."""

    def __init__(self, shard: str, ledger: Ledger, settings: Settings, cache: FrameworkCache | None = None) -> None:
        self.shard, self.settings = shard, settings
        self._ledger, self._metrics = ledger, WorkerMetrics()
        frameworks = cache or FrameworkCache()
        self._state = ShardState(shard, ledger.shard_view(shard), settings.rules, frameworks, self._metrics.stopwatch)
        self._reader = BatchStateReader(ledger, self._state)
        self._decider = JobDecider(self._state, self._metrics)
        self._daemons = DaemonSetController(ledger, self._state)
        self._lock = WorkerLock(self._state.assumed)
        self._state.refresh()
        self.registration = ledger.workers.register(shard, settings.host)
        self.renewer = ClaimRenewer(ledger.provisional)  # Renews the claims that wait for plugins.
        self.waiting_requests = WaitingRequests(self, ledger, self.renewer)
        self._observers = ObserverRunner(self._metrics.record_missed_observation)
        self.bindings = PendingBindings(shard, self.renewer, self._observers)
        self.proposer = Proposer(self._state, ledger, self._lock.hold, self._prepare_for_queue, self.bindings)

    @property
    def busy_seconds(self) -> float:
        return self._lock.busy_seconds

    def reconfigure(self, settings: Settings) -> None:
        self._state.reconfigure(settings.rules)
        self.settings = settings

    def schedule(self, batch: BatchRequest) -> BatchResponse:
        may_wait = batch.may_wait and self.waiting_requests.has_capacity
        deadlines = batch.deadlines or (batch.deadline,) * len(batch.requests)
        pairs = zip(batch.requests, deadlines, strict=True)
        # Deadlines are on the database's clock. Adding `to_monotonic` converts one to this process's monotonic clock.
        seconds_left = math.inf if batch.seconds_left is None else batch.seconds_left
        to_monotonic = time.monotonic() + seconds_left - batch.deadline
        jobs = [Job(request, batch, deadline, may_wait, deadline + to_monotonic) for request, deadline in pairs]
        for request in batch.requests:
            dependencies_of(request)  # Cache this now, while the previous batch may still hold the lock.
        self._decide_batch(jobs)
        self.report_finished(jobs)
        return build_response(jobs, self.waiting_requests.take_over(jobs))

    def resume(self, jobs: Sequence[Job]) -> None:
        """Decide jobs again after they have waited for a plugin. They may come from different batches."""
        # Jobs can commit together only if they have the same epoch, which is the worker's fencing token.
        for epoch in {job.batch.epoch for job in jobs}:
            remaining = [job for job in jobs if job.batch.epoch == epoch]
            while remaining:
                count = count_that_fits_one_batch(job.request for job in remaining)
                self._decide_batch(remaining[:count])
                remaining = remaining[count:]

    def unreserve(self, jobs: Sequence[Job]) -> None:
        if reserved := [job for job in jobs if job.binding_cycle]:
            with self._lock.hold(allow_one_commit=True):
                for job in reserved:
                    job.unreserve()

    def report_finished(self, jobs: Sequence[Job]) -> None:
        """Log finished jobs and pass them to Observer plugins."""
        is_logged = LOG.isEnabledFor(logging.DEBUG)
        if not is_logged and not any(framework.observers for framework in self._state.built_frameworks().values()):
            return
        for job in jobs:
            if job.decision:
                LOG.debug("Request %r, in attempt %d: %r", job.request.id, job.attempts, job.decision)
                if (framework := self._state.built_framework(job.request.profile)) and framework.observers:
                    self._observers.notify(framework.observers, job.request, job.decision)

    def metrics(self) -> list[MetricFamily]:
        """Return the metrics. This does not take the worker's lock, so it works while the worker is busy or stuck."""
        self._metrics.table_nodes.set(len(self._state.hosts))
        self._metrics.table_age.set(time.monotonic() - self._state.refreshed_at)
        self._metrics.waiting_requests.set(len(self.waiting_requests))
        return self._metrics.families(self._state.built_frameworks())

    def check_plugins(self) -> None:
        """Raise PluginFailed if the shard's plugins would fail every request. This does not take the worker's lock."""
        self._state.check_plugins()

    def expire_claims(self) -> None:
        self._metrics.expired_claims.inc(self._ledger.expire(record_history=self.settings.router.history_size > 0))

    def explain(self, request: Request, host: str | None = None) -> ShardTrial | Failed:
        stop_at = time.monotonic() + self.settings.router.timeout

        def attempt(advice: CollectedAdvice) -> tuple[ShardTrial | None, Sequence[AdviceRequest]]:
            if advice.failures:
                raise advice.failures[request.id]
            try:
                with self._lock.hold():
                    self._reader.refresh_table([request])
                    with TimeLimit(self._state.hosts, stop_at):
                        engine = self._state.engine(request.profile)
                        return engine.explain(request, advice.results.get(request.id), host), ()
            except AdviceNeeded as needed:
                return None, [needed.advice_request]

        try:
            trial, _ = decide_with_advice(attempt)
        except SchedulerError as error:
            return Failed.of(error, self.shard)
        assert trial
        return trial

    def refresh_if_idle(self) -> None:
        """Refresh the table if the worker is idle, so that the next request has fewer changes to read."""
        if self._lock.is_idle:
            with self._lock.hold(), suppress(StaleFencingToken):
                self._state.refresh()
                self._daemons.place(self.settings.router, self.registration, self._decide_daemons)

    def close(self) -> None:
        self._observers.close()

    def _prepare_to_place(self, requests: Sequence[Request]) -> None:
        self._reader.refresh_table(requests)
        # A daemon is an instance of a daemon set, as in Kubernetes. Place daemons first, so that other instances cannot
        # take the capacity that a daemon is waiting for.
        if self._daemons.place(self.settings.router, self.registration, self._decide_daemons):
            self._reader.refresh_table(requests)

    def _prepare_for_queue(self, requests: Sequence[Request]) -> None:
        try:
            self._prepare_to_place(requests)
        except StaleFencingToken:
            raise Conflict(f"the shard {self.shard} must place its daemons first, and was interrupted") from None

    def _decide_batch(self, jobs: list[Job]) -> None:
        """Decide jobs that form one batch and have the same epoch (the worker's fencing token)."""
        try:
            if len(jobs) != 1 or not self._place_optimistically(jobs[0]):
                self._decide_all(jobs)
        except StaleFencingToken:
            cause = "a call was cancelled, a deadline passed, or this worker's state was out of date"
            LOG.info("Returning requests %s to the router, because %s", _ids(_pending(jobs)), cause)
        except Unreachable as error:
            LOG.warning("Returning requests %s to the router: %s", _ids(_pending(jobs)), error)
        except Exception:
            # These jobs will not be resumed. Their provisional claims are left to expire.
            for job in jobs:
                job.waiting_for = None
            raise
        finally:
            self.unreserve(_pending(jobs))

    def _decide_daemons(self, batch: BatchRequest) -> Sequence[Decision | None]:
        """Decide the daemon sets' requests, with the lock held. A request's result is None if it waits for a plugin."""
        jobs = [Job(request, batch, batch.deadline, self.waiting_requests.has_capacity) for request in batch.requests]
        try:
            self._decide_all(jobs)
        finally:
            self.unreserve(_pending(jobs))
        self.report_finished(jobs)
        return build_response(jobs, self.waiting_requests.take_over(jobs)).decisions

    def _place_optimistically(self, job: Job) -> bool:
        """Try to place a simple request without refreshing the table. Any outcome but a placement is discarded."""
        request, state, started = job.request, self._state, time.monotonic()
        needs_ledger = (
            dependencies_of(request).depends_on_other_instances or request.may_have_claims or job.batch.quotas
        )
        # A busy worker takes the usual path, which can decide during another batch's commit.
        if needs_ledger or len(request.instances) > 1 or not self._lock.is_idle:
            return False
        with self._lock.hold():
            if self._daemons.has_work:
                return False
            framework = state.built_framework(request.profile)
            # Give up if the profile has plugins that would act on the decision, because the decision may be discarded.
            if not framework or framework.has_side_effects or framework.post_filters or framework.driver:
                return False
            plan = self._decider.decide(job, 0, QuotaUsage({}, {})) if state.try_skip_refresh() else None
            if not isinstance(plan, Plan):
                return False
            with closing(self._new_committer({})) as committer:
                committer.add(job, plan)
                usage = state.hosts.usage(state.hosts.row_of(plan.selections[0].node))
                try:
                    committer.commit(OptimisticClaim.of(self.shard, state.view.heads, plan, usage))
                except (StaleCopy, AlreadyAnswered):
                    return False
        job.attempts += 1
        self._metrics.record_attempts(Counter(placed=1), time.monotonic() - started)
        return True

    def _decide_all(self, pending: list[Job]) -> None:
        attempt = rounds_without_progress = 0
        backoff = Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        while pending and rounds_without_progress < _MAX_ROUNDS_WITHOUT_PROGRESS:
            if rounds_without_progress:
                backoff.pause()
            with ExitStack() as locked:
                # A retry does not assume another batch's plans, so that their failure cannot make it fail again.
                locked.enter_context(self._lock.hold(allow_one_commit=attempt == 0))
                started, results = time.monotonic(), Counter[str]()
                try:
                    self._run_round(pending, attempt, results, unlock=locked.close)
                finally:
                    results["handed_back"] = len(pending) - results.total()
                    self._metrics.record_attempts(results, time.monotonic() - started)
            still_pending = _pending(pending)
            rounds_without_progress = 0 if len(still_pending) < len(pending) else rounds_without_progress + 1
            pending = still_pending
            attempt += 1

    def _run_round(self, pending: list[Job], attempt: int, results: Counter[str], unlock: Callable[[], None]) -> None:
        """Decide the jobs and commit their plans. Count each job that gets a result in `results`, by metric label.

        `unlock` releases the worker's lock, unless the round is for daemons and so runs inside other locked work.
        """
        for job in pending:
            job.attempts += 1
        previous_batch = self._prepare_round(pending)
        quotas = quotas_of(pending)
        quota_usage = self._reader.quota_usage(quotas)
        results += finish_repeats(self._ledger, self._with_side_effects(pending))
        outcomes: dict[Job, Outcome] = {}
        committer, has_repeated_request = self._new_committer(quotas), False
        try:
            for job in self._in_queue_order(_pending(pending)):
                outcomes[job] = outcome = self._decider.decide(job, attempt, quota_usage)
                if isinstance(outcome, Plan):
                    committer.add(job, outcome)
            if not self._must_run_alone(pending):
                unlock()
            committer.wait_for_turn()
            has_previous_failed = previous_batch and not previous_batch.is_fully_committed
            if has_previous_failed and any(map(may_rely_on_earlier_plans, outcomes.values())):
                results["redone"] += len(outcomes)
                return
            committer.commit()
        except AlreadyAnswered:
            has_repeated_request = True
        finally:
            committer.close()
            results.update("placed" if job.decision else "deferred" for job in committer.committed)
            uncommitted = {job: outcome for job, outcome in outcomes.items() if job not in committer.committed}
            self.unreserve(list(uncommitted))
        results += finish_uncommitted(self._ledger, uncommitted, has_repeated_request=has_repeated_request)

    def _prepare_round(self, jobs: list[Job]) -> AssumedBatch | None:
        """Refresh the host table for the jobs, and return the previous batch if it was still committing.

        The jobs' decisions then assume that the previous batch commits, so the caller must check that it did.
        """
        previous_batch, requests = self._state.assumed.last_batch, [job.request for job in jobs]
        self._prepare_to_place(requests)
        # This is asked after the refresh, because the refresh may apply new settings.
        if previous_batch and self._must_run_alone(jobs):
            self._state.assumed.wait_until_at_most(0)
            self._prepare_to_place(requests)
            return None
        return previous_batch

    def _must_run_alone(self, jobs: list[Job]) -> bool:
        """Return True if this batch must not overlap with any other batch.

        A plan for an instance that has claims may replace them, so it cannot be assumed by adding its amounts. A plugin
        with side effects must not run for a repeated request, and only a finished commit shows that it is a repeat.
        """
        return bool(self._with_side_effects(jobs)) or any(job.request.may_have_claims for job in jobs)

    def _with_side_effects(self, jobs: list[Job]) -> list[Job]:
        """Return the jobs whose plugins have side effects, and so must not run again for a repeated request."""
        frameworks = {name: self._state.find_framework(name) for name in {job.request.profile for job in jobs}}
        profiles = {name for name, framework in frameworks.items() if framework and framework.has_side_effects}
        return [job for job in jobs if job.request.profile in profiles] if profiles else []

    def _in_queue_order(self, pending: list[Job]) -> list[Job]:
        """Sort the jobs with the QueueOrder plugins, if there are any."""
        if (default := self._state.find_framework()) and default.queue_orders:
            try:
                return default.sort_waiting(pending, lambda job: job.request)
            except PluginFailed as error:
                LOG.exception("Deciding requests %s in the order of their arrival: %s", _ids(pending), error)
        return pending

    def _new_committer(self, quotas: Quotas) -> PlanCommitter:
        return PlanCommitter(self._state, self._ledger, self.registration, self._reader.member_cache, quotas)


def _pending(jobs: Sequence[Job]) -> list[Job]:
    return [job for job in jobs if job.decision is None and job.waiting_for is None]


def _ids(jobs: Sequence[Job]) -> str:
    return ids_of(job.request for job in jobs)
