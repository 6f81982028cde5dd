"""Joins and leaves the queue that a router shares with other schedulers, as its problems come and go."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Final

from shardsched.model.readiness import Problem, RouterState
from shardsched.router.readiness.policy import CONSUMER_PRIORITIES, choose_state

LOG = logging.getLogger(__name__)

# A normal start has problems for a moment, which are not worth a warning.
_QUIET_START_SECONDS: Final = 3.0
_WARNINGS: Final = {
    RouterState.STARTING: "Not serving the topic %s yet: %s",
    RouterState.STEPPED_BACK: "Leaving the topic %s to other schedulers: %s",
    RouterState.LAST_RESORT: "Taking calls on the topic %s only if no other scheduler does: %s",
    RouterState.PROTECTING_ISOLATION: (
        "Still taking calls on the topic %s, because nova-scheduler would not keep an isolated shard apart: %s"
    ),
}


class SharedQueue:
    """`set_priority` sets the router's priority as a consumer of the queue. With None, the router leaves the queue."""

    def __init__(self, topic: str, router_name: str, set_priority: Callable[[int | None], None]) -> None:
        self.state = RouterState.STARTING
        self._topic, self._router_name, self._set_priority = topic, router_name, set_priority
        self._first_seen: dict[str, float] = {}
        self._logged: tuple[object, ...] = ()

    def update(self, problems: Sequence[Problem], step_back_after: float, *, may_step_back: bool) -> None:
        now = time.monotonic()
        self._first_seen = {problem.kind: self._first_seen.get(problem.kind, now) for problem in problems}
        ages = {problem: now - self._first_seen[problem.kind] for problem in problems}
        state = choose_state(self.state, ages, step_back_after, may_step_back=may_step_back)
        if state is not self.state:
            self._set_priority(CONSUMER_PRIORITIES.get(state))
            if state is RouterState.SERVING or (state.takes_calls and self.state is RouterState.STARTING):
                LOG.info("Serving the topic %s as %s", self._topic, self._router_name)
            self.state = state
        if state is RouterState.STARTING:
            problems = [it for it in problems if it.fails_at_once or ages[it] > _QUIET_START_SECONDS]
        self._warn_once(problems)

    def _warn_once(self, problems: Sequence[Problem]) -> None:
        logged, self._logged = self._logged, (self.state, *(problem.kind for problem in problems))
        if problems and self.state in _WARNINGS and logged != self._logged:
            LOG.warning(_WARNINGS[self.state], self._topic, "; ".join(problem.message for problem in problems))
