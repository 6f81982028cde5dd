"""Decides whether a router that has problems keeps taking RPC calls, or leaves them to other schedulers.

Under Nova, the routers and any running nova-scheduler consume one queue. A router "steps back" by leaving that queue.
"""

from collections.abc import Sequence
from typing import Final

from shardsched.model.reports.readiness import ReadinessProblem, RouterState

# The broker gives a call to the consumer with the highest priority, and nova-scheduler's priority is 0. A ready router
# has a higher priority, so nova-scheduler stays idle. If nova-scheduler were busy when the operator stopped it, its
# calls in progress would be dropped, and those boots would fail.
CONSUMER_PRIORITIES: Final = {
    RouterState.SERVING: 2,
    RouterState.PROTECTING_ISOLATION: 1,
    RouterState.LAST_RESORT: -1,
}


def choose_state(
    current: RouterState, problems: Sequence[ReadinessProblem], *, is_overdue: bool, may_step_back: bool
) -> RouterState:
    """Return the router's next state.

    `is_overdue` is True if the router has had problems for `[router] step_back_after` seconds. `may_step_back` is False
    if nova-scheduler must not get the calls, because it could place any instance in an isolated shard. (The hosts of
    an isolated shard are reserved for the requests that are routed to that shard.)
    """
    # A problem is serious if it makes requests fail at once. If it only delays requests, it is serious once overdue.
    serious = [problem for problem in problems if problem.fails_at_once or is_overdue]
    # A router normally starts taking calls only when it has no problems. But one broken shard must not keep it from
    # serving the other shards for ever. So it also starts if each problem affects only some requests and is
    # serious. A problem that is not yet serious may be only a brief delay, so the router waits for it to end.
    may_start_taking_calls = all(problem.is_partial and problem in serious for problem in problems)
    if not current.takes_calls and not may_start_taking_calls:
        return current if current is RouterState.STARTING or may_step_back else RouterState.PROTECTING_ISOLATION
    if not serious:
        return RouterState.SERVING
    if not may_step_back:
        return RouterState.PROTECTING_ISOLATION
    return RouterState.LAST_RESORT if all(problem.is_partial for problem in serious) else RouterState.STEPPED_BACK
