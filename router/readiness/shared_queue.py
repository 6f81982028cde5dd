"""Makes a router join or leave the RPC queue that it shares with nova-scheduler, according to its readiness."""

import logging
from collections.abc import Callable, Sequence
from typing import Final

from shardsched.model.reports.readiness import ReadinessProblem, RouterState
from shardsched.router.readiness.policy import CONSUMER_PRIORITIES, choose_state

LOG = logging.getLogger(__name__)

# Even a normal start has brief problems. For this long after a start, a problem is logged only if it makes requests
# fail immediately.
_QUIET_START_SECONDS: Final = 3.0
_WARNINGS: Final = {
    RouterState.STARTING: "Not serving the topic %s yet: %s",
    RouterState.STEPPED_BACK: "Leaving the topic %s to other schedulers: %s",
    RouterState.LAST_RESORT: "Taking calls on the topic %s only if no other scheduler does: %s",
    RouterState.PROTECTING_ISOLATION: (
        "Still taking calls on the topic %s, because nova-scheduler would break a shard's isolation: %s"
    ),
}


class QueueSubscription:
    """Applies the state that `policy.choose_state` chooses for the router, and logs each change.

    `set_priority` sets the router's priority as a consumer of the queue, and returns whether that priority is in effect
    yet. With None, the router leaves the queue. `state` changes only once the new state's priority is in effect.
    """

    def __init__(self, topic: str, router_name: str, set_priority: Callable[[int | None], bool]) -> None:
        self.state = RouterState.STARTING
        self._topic, self._router_name, self._set_priority = topic, router_name, set_priority
        self._problems_since: float | None = None
        self._last_situation: tuple[object, ...] = ()  # The state and the kinds of the problems at the last update.

    def update(
        self, problems: Sequence[ReadinessProblem], now: float, step_back_after: float, *, may_step_back: bool
    ) -> None:
        # Requests keep failing when one problem is followed by another, so `_problems_since` is reset only by an update
        # that has no problems.
        since = now if self._problems_since is None else self._problems_since
        self._problems_since = since if problems else None
        is_overdue = now - since >= step_back_after
        state = choose_state(self.state, problems, is_overdue=is_overdue, may_step_back=may_step_back)
        is_in_effect = self._set_priority(CONSUMER_PRIORITIES.get(state))
        if is_in_effect and state is not self.state:
            if state is RouterState.SERVING or (state.takes_calls and self.state is RouterState.STARTING):
                LOG.info("Serving the topic %s as %s", self._topic, self._router_name)
            self.state = state
        if self.state is RouterState.STARTING and now - since <= _QUIET_START_SECONDS:
            problems = [problem for problem in problems if problem.fails_at_once]
        self._warn_once(problems)

    def _warn_once(self, problems: Sequence[ReadinessProblem]) -> None:
        situation = (self.state, *(problem.kind for problem in problems))
        has_changed, self._last_situation = situation != self._last_situation, situation
        if problems and self.state in _WARNINGS and has_changed:
            LOG.warning(_WARNINGS[self.state], self._topic, "; ".join(problem.message for problem in problems))
