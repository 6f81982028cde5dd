"""One request on a worker, and the reasons for which its answer can come later."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardsched.engine.framework.advisors import AdviceRequest, AdvisorResults
from shardsched.model.decision import Decision, InProgress
from shardsched.model.history import ScoreDetails, encode_details
from shardsched.model.quotas import Quotas
from shardsched.model.request import Request
from shardsched.rpc.protocol import BatchRequest, BatchResponse
from shardsched.shards.binding.binding_cycle import BindingCycle

# An advisor must be asked; or the room is held, and permits and binds must run; or another copy is at that stage.
Detour = AdviceRequest | BindingCycle | InProgress


@dataclass(eq=False, slots=True)
class Job:
    """It may claim under the epoch of the `batch` that brought it, and before `deadline` on the database's clock.

    One that the worker has done with, and that has neither an answer nor a detour, is handed back to the router.
    """

    request: Request
    batch: BatchRequest
    deadline: float
    may_wait: bool
    attempts: int = 0
    grounds: tuple[ScoreDetails, ...] = ()
    counsel: AdvisorResults | None = None
    reservation: BindingCycle | None = None
    detour: Detour | None = None
    answer: Decision | None = None

    def unreserve(self) -> None:
        if self.reservation:
            self.reservation.undo()
            self.reservation = None


def quotas_of(jobs: Sequence[Job]) -> Quotas:
    batches = {id(job.batch): job.batch for job in jobs}.values()
    return {project: limits for batch in batches for project, limits in batch.quotas.items()}


def answers_of(jobs: Sequence[Job | None], later: dict[int, str]) -> BatchResponse:
    """None stands for a job that the worker does not know. Those in `later` may be changing, and are not read."""
    ended = [None if index in later else job for index, job in enumerate(jobs)] if later else jobs
    noted = any(job and job.batch.with_details for job in jobs)
    notes = [encode_details((job.attempts, job.grounds)) if job else b"" for job in ended] if noted else []
    return BatchResponse([job.answer if job else None for job in ended], notes, later)
