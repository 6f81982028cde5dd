"""Commits a batch's plans in one transaction, and then updates the batch's jobs and the worker's host table."""

from itertools import compress

from shardsched.db.affinity.member_cache import MemberCache
from shardsched.db.claims.commit import FencingToken
from shardsched.db.claims.optimistic import OptimisticClaim
from shardsched.db.ledger import Ledger
from shardsched.db.services.worker_registrations import WorkerRegistration
from shardsched.model.decision import Placed
from shardsched.model.hosts.fleet import NodeUsage, ShardDelta
from shardsched.model.hosts.plan import Plan
from shardsched.model.quotas import Quotas
from shardsched.shards.jobs.job import Job
from shardsched.shards.state import ShardState


class PlanCommitter:
    """Call `add` for each plan, then `commit`, and finally `close`, even after an error."""

    def __init__(
        self, state: ShardState, ledger: Ledger, registration: WorkerRegistration, members: MemberCache, quotas: Quotas
    ) -> None:
        self.committed: set[Job] = set()
        self._state, self._ledger, self._registration = state, ledger, registration
        self._member_cache, self._quotas = members, quotas
        self._plans: dict[Job, Plan] = {}
        self._usage_after_commit: dict[int, NodeUsage] = {}  # By node id.

    def add(self, job: Job, plan: Plan) -> None:
        self._plans[job] = plan

    def commit(self, optimistic: OptimisticClaim | None = None) -> None:
        if not (jobs := list(self._plans)):
            return
        # Each worker writes its own stream of the shard's changelog. The stream is named after the worker.
        view, stream = self._state.view, self._registration.name
        # The commit fails if the worker's epoch or the stream's head (its last entry number) has changed. The epoch
        # is a counter that a router increments before it resends or cancels work.
        epoch, deadline = jobs[0].batch.epoch, min(job.deadline for job in jobs)
        token = FencingToken(self._registration, epoch, deadline, view.head_of(stream), self._quotas)
        result = self._ledger.claim(list(self._plans.values()), token, self._member_cache, optimistic)
        self.committed, self._usage_after_commit = set(compress(jobs, result.accepted)), result.usage
        if self.committed:
            view.skip_own_entry(stream)

    def close(self) -> None:
        """Give the committed jobs their results, and withdraw the other plans from the host table."""
        for job, plan in self._plans.items():
            if job not in self.committed:
                self._state.engine(job.request.profile).withdraw(plan)
                job.unreserve()
            elif plan.provisional_token:  # The claims are provisional until the permit and bind plugins have run.
                job.waiting_for, job.scores = job.binding_cycle, plan.scores
            else:
                job.decision, job.scores = Placed(self._state.shard, plan.placements), plan.scores
        if self._usage_after_commit:
            self._state.hosts.apply(ShardDelta(usage=self._usage_after_commit))
