"""Decides from a router's problems whether it takes the calls that other schedulers could take instead."""

from collections.abc import Sequence
from typing import Final

from shardsched.model.reports.readiness import Problem, RouterState

# The broker gives a call to the consumer with the highest priority, and nova-scheduler's is 0. A ready router
# outranks it, because boots would otherwise fail during a switch: a stopping nova-scheduler drops its calls.
CONSUMER_PRIORITIES: Final = {
    RouterState.SERVING: 2,
    RouterState.PROTECTING_ISOLATION: 1,
    RouterState.LAST_RESORT: -1,
}


def choose_state(
    current: RouterState, problems: Sequence[Problem], *, is_overdue: bool, may_step_back: bool
) -> RouterState:
    """Return the next state. `is_overdue` says that the router has had problems for all of `step_back_after`."""
    lasting = [problem for problem in problems if problem.fails_at_once or is_overdue]
    # A router starts taking calls only when it has no problems. The exception is a lasting problem that affects only
    # some requests, because one shard must not keep the others from being served.
    if not current.takes_calls and any(not (problem.is_partial and problem in lasting) for problem in problems):
        return current if current is RouterState.STARTING or may_step_back else RouterState.PROTECTING_ISOLATION
    if not lasting:
        return RouterState.SERVING
    if not may_step_back:
        return RouterState.PROTECTING_ISOLATION
    return RouterState.LAST_RESORT if all(problem.is_partial for problem in lasting) else RouterState.STEPPED_BACK
