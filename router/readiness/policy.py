"""Decides from a router's problems whether it takes the calls that other schedulers could take instead."""

from collections.abc import Mapping
from typing import Final

from shardsched.model.readiness import Problem, RouterState

# The broker gives a call to the consumer with the highest priority, and nova-scheduler's is 0. A ready router
# outranks it, because boots would otherwise fail during a switch: a stopping nova-scheduler drops its calls.
CONSUMER_PRIORITIES: Final = {
    RouterState.SERVING: 2,
    RouterState.PROTECTING_ISOLATION: 1,
    RouterState.LAST_RESORT: -1,
}


def choose_state(
    current: RouterState, problem_ages: Mapping[Problem, float], step_back_after: float, *, may_step_back: bool
) -> RouterState:
    """Return the next state. `problem_ages` has the seconds for which each problem has lasted."""
    lasting = [problem for problem, age in problem_ages.items() if problem.fails_at_once or age >= step_back_after]
    # One shard must not keep the others from being served, so a start waits only a short time for a partial problem.
    if not current.takes_calls and any(not (problem.is_partial and problem in lasting) for problem in problem_ages):
        return current if current is RouterState.STARTING or may_step_back else RouterState.PROTECTING_ISOLATION
    if not lasting:
        return RouterState.SERVING
    if not may_step_back:
        return RouterState.PROTECTING_ISOLATION
    return RouterState.LAST_RESORT if all(problem.is_partial for problem in lasting) else RouterState.STEPPED_BACK
