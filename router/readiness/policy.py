"""Decides whether a router that has problems keeps taking RPC calls, or leaves them to other schedulers.

Under Nova, the routers and any running nova-scheduler consume one queue. A router "steps back" by leaving that queue.
"""

from collections.abc import Sequence
from typing import Final

from shardsched.model.reports.readiness import Problem, RouterState

# The broker gives a call to the consumer with the highest priority, and nova-scheduler's priority is 0. A ready router
# has a higher one, so that nova-scheduler has no calls in progress when the operator stops it. nova-scheduler would
# drop such calls, and their boots would fail.
CONSUMER_PRIORITIES: Final = {
    RouterState.SERVING: 2,
    RouterState.PROTECTING_ISOLATION: 1,
    RouterState.LAST_RESORT: -1,
}


def choose_state(
    current: RouterState, problems: Sequence[Problem], *, is_overdue: bool, may_step_back: bool
) -> RouterState:
    """Return the router's next state.

    `is_overdue` is True if the router has had problems for `[router] step_back_after` seconds. `may_step_back` is False
    if nova-scheduler must not get the calls. An isolated shard reserves its hosts for the requests that are routed to
    it, and nova-scheduler could place other instances on those hosts.
    """
    # A problem is serious if it makes requests fail at once. One that only delays them becomes serious when overdue.
    serious = [problem for problem in problems if problem.fails_at_once or is_overdue]
    # A router starts taking calls if it has no problems. While a problem is not yet serious, the router waits for it to
    # end. Once every problem is serious, the router starts anyway if each one affects only some requests, because one
    # broken shard must not keep the other shards from being served.
    may_start_taking_calls = all(problem.is_partial and problem in serious for problem in problems)
    if not current.takes_calls and not may_start_taking_calls:
        return current if current is RouterState.STARTING or may_step_back else RouterState.PROTECTING_ISOLATION
    if not serious:
        return RouterState.SERVING
    if not may_step_back:
        return RouterState.PROTECTING_ISOLATION
    return RouterState.LAST_RESORT if all(problem.is_partial for problem in serious) else RouterState.STEPPED_BACK
