"""Claims the hosts that a worker chose for a batch of requests, in one database transaction."""

from contextlib import ExitStack
from itertools import compress

from shardsched.db.affinity.member_cache import MemberCache
from shardsched.db.claims.commit import FencingToken
from shardsched.db.claims.optimistic import OptimisticClaim
from shardsched.db.ledger import Ledger
from shardsched.db.services.worker_registrations import WorkerRegistration
from shardsched.model.decision import Placed
from shardsched.model.hosts.fleet import NodeUsage
from shardsched.model.hosts.plan import Plan
from shardsched.model.quotas import Quotas
from shardsched.shards.jobs.job import Job
from shardsched.shards.state.shard_state import ShardState


class PlanCommitter:
    """Call `add` for each plan, then `wait_for_turn` and `commit`, and finally `close`, even after an error.

    The constructor and `add` need the worker's lock. The other methods do not use the host table, so another thread can
    decide the next batch meanwhile.
    """

    def __init__(
        self, state: ShardState, ledger: Ledger, registration: WorkerRegistration, members: MemberCache, quotas: Quotas
    ) -> None:
        self.committed: set[Job] = set()
        self._state, self._ledger, self._registration = state, ledger, registration
        self._member_cache, self._quotas = members, quotas
        self._jobs: list[Job] = []
        self._usage_after_commit: dict[int, NodeUsage] = {}  # By node id.
        self._until_close = ExitStack()
        self._batch = state.assumed.start()

    def add(self, job: Job, plan: Plan) -> None:
        self._jobs.append(job)
        self._batch.plans.append(plan)

    def wait_for_turn(self) -> None:
        """Wait until the previous batch's commit has ended, so that batches commit in the order of their decisions."""
        self._state.assumed.wait_until_first(self._batch)

    def commit(self, optimistic: OptimisticClaim | None = None) -> None:
        if not (jobs := self._jobs):
            return
        # Each worker writes its own stream of the shard's changelog. The stream is named after the worker.
        view, stream = self._state.view, self._registration.name
        # The commit fails if the worker's epoch or the stream's head (its last entry number) has changed. The epoch
        # is a counter that a router increments before it resends or cancels work.
        epoch, deadline = jobs[0].batch.epoch, min(job.deadline for job in jobs)
        token = FencingToken(self._registration, epoch, deadline, view.head_of(stream), self._quotas)
        result = self._ledger.claim(self._batch.plans, token, self._member_cache, optimistic, self._exclude_readers)
        self.committed, self._usage_after_commit = set(compress(jobs, result.accepted)), result.usage
        if self.committed:
            view.skip_own_entry(stream)

    def close(self) -> None:
        """Give the committed jobs their results. The next refresh removes the other plans from the host table."""
        plans, assumed = dict(zip(self._jobs, self._batch.plans, strict=True)), self._state.assumed
        failed = [plan for job, plan in plans.items() if job not in self.committed]
        with self._until_close, assumed.lock:
            self._state.view.read_again(selection.node.id for plan in failed for selection in plan.selections)
            self._batch.is_fully_committed = not failed
            assumed.finish(self._batch, self._usage_after_commit)
        for job in self.committed:
            plan = plans[job]
            job.scores = plan.scores
            if plan.provisional_token:  # The claims are provisional until the permit and bind plugins have run.
                job.waiting_for = job.binding_cycle
            else:
                job.decision = Placed(self._state.shard, plan.placements)

    def _exclude_readers(self) -> bool:
        """Take `AssumedPlans.lock` until `close`, and return whether that needed a wait.

        The next batch then sees the commit together with its effects on the view, the member cache and assumed plans.
        """
        lock = self._state.assumed.lock
        if must_wait := not lock.acquire(blocking=False):
            lock.acquire()
        self._until_close.callback(lock.release)
        return must_wait
