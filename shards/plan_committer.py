"""Commits a batch's plans in order. In a large batch, the first plans are committed while the later ones are decided.

Those early commits run on a background thread, which uses only the database. The host table and the jobs (the requests
being decided) are updated when the last commit has ended.
"""

from concurrent.futures import Future, wait
from functools import partial
from itertools import compress

from shardsched.concurrency.threads import run_in_thread
from shardsched.constraints.registry import dependencies_of
from shardsched.db.affinity.member_cache import MemberCache
from shardsched.db.claims.commit import FencingToken
from shardsched.db.claims.optimistic import OptimisticClaim
from shardsched.db.ledger import Ledger
from shardsched.db.services.worker_registrations import WorkerRegistration
from shardsched.model.decision import Placed
from shardsched.model.hosts.fleet import NodeUsage, Plan, ShardDelta
from shardsched.model.quotas import Quotas
from shardsched.shards.job import Job
from shardsched.shards.state import ShardState

# A smaller transaction would spend too much of its time on round trips and on flushing the database's log.
_MIN_PLANS_IN_BACKGROUND = 150


class PlanCommitter:
    """Call `add` for each plan, then `commit_remaining`, and finally `close`, even after an error."""

    def __init__(
        self, state: ShardState, ledger: Ledger, registration: WorkerRegistration, members: MemberCache, quotas: Quotas
    ) -> None:
        self.committed: set[Job] = set()
        self._state, self._ledger, self._registration = state, ledger, registration
        self._member_cache, self._quotas = members, quotas
        self._plans: dict[Job, Plan] = {}
        self._unsent_jobs: list[Job] = []
        self._background_commit: Future[None] | None = None
        self._may_commit_in_background = not quotas
        self._latest_usage: dict[int, NodeUsage] = {}  # By node id, as the last transaction to lock the node left it.

    def add(self, job: Job, plan: Plan) -> None:
        self._plans[job] = plan
        self._unsent_jobs.append(job)
        # With quotas, or rules that count other instances, the batch stays one transaction. Each extra transaction
        # would count the project's usage or those instances again, which costs more than the background commit saves.
        if dependencies_of(plan.request).depends_on_other_instances:
            self._may_commit_in_background = False
        # A provisional claim could expire if it were committed early, as its renewal starts only after the batch.
        if plan.provisional_token:
            self._may_commit_in_background = False
        if (
            self._may_commit_in_background
            and len(self._unsent_jobs) >= _MIN_PLANS_IN_BACKGROUND
            and self._may_send_next()
        ):
            jobs, self._unsent_jobs = self._unsent_jobs, []
            self._background_commit = run_in_thread(partial(self._commit, jobs))

    def commit_remaining(self, optimistic: OptimisticClaim | None = None) -> None:
        """Commit the plans that are still unsent. If an earlier transaction failed, raise its error instead."""
        if self._background_commit:
            self._background_commit.result()
        if self._unsent_jobs:
            self._commit(self._unsent_jobs, optimistic)

    def close(self) -> None:
        """Give the committed jobs their results, and withdraw the other plans from the host table."""
        if self._background_commit:
            wait([self._background_commit])
        for job, plan in self._plans.items():
            if job not in self.committed:
                self._state.engine(job.request.profile).withdraw(plan)
                job.unreserve()
            elif plan.provisional_token:  # The claims are not final until the permit and bind plugins have run.
                job.waiting_for, job.scores = job.binding_cycle, plan.scores
            else:
                job.decision, job.scores = Placed(self._state.shard, plan.placements), plan.scores
        if self._latest_usage:
            self._state.hosts.apply(ShardDelta(usage=self._latest_usage))

    def _may_send_next(self) -> bool:
        """The next commit may start only when the previous one, if any, has succeeded. This keeps plans in order."""
        previous = self._background_commit
        return previous is None or (previous.done() and previous.exception() is None)

    def _commit(self, jobs: list[Job], optimistic: OptimisticClaim | None = None) -> None:
        # Each worker writes its own stream of the shard's changelog, which is named after the worker.
        view, stream = self._state.view, self._registration.name
        # The commit fails if the worker's epoch (a counter) or the stream's head (its last entry number) has changed.
        epoch, deadline = jobs[0].batch.epoch, min(job.deadline for job in jobs)
        token = FencingToken(self._registration, epoch, deadline, view.head_of(stream), self._quotas)
        result = self._ledger.claim([self._plans[job] for job in jobs], token, self._member_cache, optimistic)
        self.committed.update(compress(jobs, result.accepted))
        self._latest_usage |= result.usage
        if any(result.accepted):
            view.skip_own_entry(stream)
