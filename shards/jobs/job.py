"""The state of one request while a worker handles it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from shardsched.engine.framework.advice_results import AdviceRequest, AdvisorResults
from shardsched.model.decision import Decision, InProgress
from shardsched.model.quotas import Quotas
from shardsched.model.reports.history import encode_details
from shardsched.model.requests.request import Request
from shardsched.rpc.protocol import BatchRequest, BatchResponse
from shardsched.shards.binding.binding_cycle import BindingCycle

# A job waits for an advisor plugin, for its permit and bind plugins, or for a duplicate of its request to finish.
WaitingFor = AdviceRequest | BindingCycle | InProgress


@dataclass(eq=False, slots=True)
class Job:
    """One request on a worker. The router resends it if the job ends with neither `decision` nor `waiting_for`."""

    request: Request
    batch: BatchRequest  # The job may claim only under `batch.epoch`, the worker's fencing token.
    deadline: float  # On the database's clock. Nothing is claimed after the deadline.
    may_wait: bool  # If False, the job fails instead of waiting for a plugin.
    stop_at: float = math.inf  # The deadline on the monotonic clock, after which the engine stops working on the job.
    attempts: int = 0
    lost_races: int = 0  # How many of its claims failed because another commit came first.
    is_first_decision: bool = True  # False on a retry, which must not count again in the statistics of request sizes.
    scores: tuple[bytes, ...] = ()  # The `scores` of its committed plan.
    advice: AdvisorResults | None = None
    binding_cycle: BindingCycle | None = None
    waiting_for: WaitingFor | None = None
    decision: Decision | None = None

    def unreserve(self) -> None:
        if self.binding_cycle:
            self.binding_cycle.unreserve()
            self.binding_cycle = None


def quotas_of(jobs: Sequence[Job]) -> Quotas:
    batches = {id(job.batch): job.batch for job in jobs}.values()
    return {project: limits for batch in batches for project, limits in batch.quotas.items()}


def build_response(jobs: Sequence[Job | None], job_ids: dict[int, str]) -> BatchResponse:
    """Build the reply to the router. None in `jobs` stands for a job that this worker does not know.

    `job_ids` has the ids of the jobs that are still running, by index in `jobs`. Those jobs get no decision.
    """
    finished = [None if index in job_ids else job for index, job in enumerate(jobs)] if job_ids else jobs
    with_details = any(job and job.batch.with_details for job in jobs)
    details = [encode_details(job.attempts, job.scores) if job else b"" for job in finished] if with_details else []
    lost_races = sum(job.lost_races for job in finished if job)
    return BatchResponse([job.decision if job else None for job in finished], details, job_ids, lost_races)
