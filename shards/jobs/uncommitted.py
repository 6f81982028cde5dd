"""Finishes the jobs that claimed nothing in a round, or leaves them to be decided again."""

from collections import Counter
from collections.abc import Mapping, Sequence

from shardsched.constraints.registry import dependencies_of
from shardsched.db.ledger import Ledger
from shardsched.engine.framework.advice_results import AdviceRequest
from shardsched.model.decision import Decision, Failed, InProgress, Placed, Refused
from shardsched.model.hosts.plan import Plan
from shardsched.shards.jobs.job import Job
from shardsched.shards.jobs.job_decider import Outcome

# The metric label of an attempt that made no new claim, by the type of its outcome. `Placed` makes no claim
# if the caller wanted only hosts, as for a rebuild. None means that the job will be decided again.
_METRIC_LABELS = {Placed: "placed", Refused: "refused", Failed: "error", type(None): "redone"}


def may_rely_on_earlier_plans(outcome: Outcome) -> bool:
    """Return whether a request must be decided again if a plan that was decided before it fails to commit.

    A refusal must, because the failed plan's capacity is free again. So must a plan that depends on other instances, or
    whose start-up estimate counts on the images that earlier plans would pull. Any other plan is still valid.
    """
    if not isinstance(outcome, Plan):
        return True
    return dependencies_of(outcome.request).depends_on_other_instances or bool(outcome.selections[0].startup)


def finish_repeats(ledger: Ledger, jobs: Sequence[Job]) -> Counter[str]:
    """Finish each job whose request already has a result in the database. Return the count of each metric label."""
    pairs = zip(jobs, ledger.find_previous_results([job.request for job in jobs]), strict=True)
    return Counter(_finish(job, previous_result, None) for job, previous_result in pairs if previous_result)


def finish_uncommitted(ledger: Ledger, outcomes: Mapping[Job, Outcome], *, has_repeated_request: bool) -> Counter[str]:
    """Finish the jobs, which are in the order of their decisions. Return the count of each metric label.

    A repeated request gets its stored result. A job whose plan failed to commit is decided again, and so are the later
    jobs, because their decisions assumed that plan. The other jobs keep their outcome from this round.
    """
    results: Counter[str] = Counter()
    to_finish: dict[Job, Decision | AdviceRequest | None] = {}
    did_earlier_plan_fail = False
    for job, outcome in outcomes.items():
        if not isinstance(outcome, Plan):
            is_outdated = did_earlier_plan_fail and not isinstance(outcome, AdviceRequest)
            to_finish[job] = None if is_outdated else outcome
            continue
        did_earlier_plan_fail = True
        if has_repeated_request:
            to_finish[job] = None
        else:
            results["lost_race"] += 1
            job.lost_races += 1
    # A repeated request gets its original decision, even if it would not fit a second time.
    previous = ledger.find_previous_results([job.request for job in to_finish])
    for (job, new_outcome), previous_result in zip(to_finish.items(), previous, strict=True):
        results[_finish(job, previous_result, new_outcome)] += 1
    return results


def _finish(job: Job, previous: Placed | Failed | None, new_outcome: Decision | AdviceRequest | None) -> str:
    """Finish a job, preferring its request's stored result. Return the metric label."""
    outcome = previous or new_outcome
    if isinstance(outcome, AdviceRequest) or (isinstance(outcome, InProgress) and job.may_wait):
        job.waiting_for = outcome
        return "deferred"
    job.decision = outcome
    return "repeated" if isinstance(previous, Placed) else _METRIC_LABELS.get(type(outcome), "error")
