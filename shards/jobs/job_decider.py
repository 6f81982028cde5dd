"""Decides one job (a request on a worker): checks its quota, runs the engine, and runs the reserve plugins."""

import logging
import secrets

import msgspec

from shardsched.engine.framework.advice_results import AdviceNeeded, AdviceRequest
from shardsched.engine.framework.cycle import Engine
from shardsched.model.decision import Decision, Failed, Placed, Refused
from shardsched.model.errors import Conflict, DeadlineExceeded, InvalidInput, Overloaded, PluginFailed
from shardsched.model.hosts.plan import Plan, ProvisionalToken
from shardsched.model.quotas import QuotaUsage, quota_refusal
from shardsched.shards.binding.binding_cycle import BindingCycle
from shardsched.shards.jobs.job import Job
from shardsched.shards.metrics import WorkerMetrics
from shardsched.shards.state.shard_state import ShardState
from shardsched.shards.state.time_limit import TimeLimit

LOG = logging.getLogger(__name__)

# A plan to commit, a decision that claims nothing, or a question that an advisor (a slow plugin) must answer.
Outcome = Plan | Decision | AdviceRequest


class JobDecider:
    def __init__(self, state: ShardState, metrics: WorkerMetrics) -> None:
        self._state, self._metrics, self._shard = state, metrics, state.shard

    def decide(self, job: Job, attempt: int, quota_usage: QuotaUsage) -> Outcome:
        """Decide the job. If the outcome is a plan, its usage is added to the host table and to `quota_usage`."""
        request = job.request
        if excess := quota_usage.find_excess([request]):
            return quota_refusal(self._shard, len(self._state.hosts), excess)
        self._metrics.start_decision()
        try:
            engine = self._state.engine(request.profile)
            engine.records_scores = job.batch.with_details
            # The engine counts a new request in its statistics of request sizes. A retry must not count again.
            is_first_decision, job.is_first_decision = job.is_first_decision, False
            with TimeLimit(self._state.hosts, job.stop_at):
                outcome = engine.decide(request, attempt, job.advice, is_first_decision=is_first_decision)
            if isinstance(outcome, Plan) and request.overrides.claim_mode == "none":
                # The caller wants hosts but no claim, as Nova does for a rebuild.
                engine.withdraw(outcome)
                job.scores = outcome.scores
                return Placed(self._shard, outcome.placements)
            if engine.framework.has_binding_cycle and isinstance(outcome, Plan):
                outcome = self._reserve(job, engine, outcome)
        except AdviceNeeded as needed:
            return needed.advice_request if job.may_wait else Failed.of(self._too_many_waiting(), self._shard)
        except (Conflict, DeadlineExceeded, InvalidInput, Overloaded) as error:
            return Failed.of(error, self._shard)
        except PluginFailed as error:
            LOG.exception("Request %r: %s", request.id, error)
            return Failed.of(error, self._shard)
        if isinstance(outcome, Plan):
            quota_usage.spend([request])
        return outcome

    def _reserve(self, job: Job, engine: Engine, plan: Plan) -> Plan | Refused:
        """Run the reserve plugins. If they refuse or fail, withdraw the plan from the host table."""
        outcome: Plan | Refused | None = None
        try:
            job.binding_cycle = cycle = BindingCycle(self._shard, engine.framework, plan)
            if cycle.may_block:
                if not job.may_wait:
                    raise self._too_many_waiting()
                # The claim is provisional until the permit and bind plugins have accepted it.
                token = ProvisionalToken(secrets.token_hex(16), job.request.instances, job.deadline)
                cycle.plan = msgspec.structs.replace(plan, provisional_token=token)
            outcome = cycle.reserve() or cycle.plan
            return outcome
        finally:
            if not isinstance(outcome, Plan):
                engine.withdraw(plan)
                job.unreserve()

    def _too_many_waiting(self) -> Overloaded:
        return Overloaded(f"the shard {self._shard} has too many requests waiting for plugins; try again later")
