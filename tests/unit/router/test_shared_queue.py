"""Tests when a router joins and leaves the queue that it shares with other schedulers."""

import logging

import pytest

from shardsched.model.reports.readiness import ReadinessProblem, RouterState
from shardsched.router.readiness.shared_queue import QueueSubscription

PLACEMENT, MIRROR = (
    ReadinessProblem("placement", "Placement is down"),
    ReadinessProblem("stale_mirror", "the mirror is stale"),
)


def update(queue, now, *problems):
    queue.update(problems, now, 15, may_step_back=True)
    return queue.state


@pytest.mark.parametrize(
    ("problems_by_time", "state"),
    [
        ({1: [PLACEMENT], 15: [PLACEMENT]}, RouterState.SERVING),
        ({1: [PLACEMENT], 16: [PLACEMENT]}, RouterState.STEPPED_BACK),
        ({1: [PLACEMENT], 10: [MIRROR], 16: [MIRROR]}, RouterState.STEPPED_BACK),
        ({1: [PLACEMENT], 9: [], 10: [MIRROR], 24: [MIRROR]}, RouterState.SERVING),
    ],
)
def test_the_time_to_step_back_counts_from_when_the_router_last_had_no_problem(problems_by_time, state):
    queue = QueueSubscription("scheduler", "router", lambda _priority: True)
    update(queue, 0)
    for now, problems in problems_by_time.items():
        update(queue, now, *problems)
    assert queue.state is state


def test_a_state_is_shown_and_logged_only_once_its_priority_is_in_effect(caplog):
    caplog.set_level(logging.INFO)
    in_effect = None
    queue = QueueSubscription("scheduler", "router", lambda priority: priority == in_effect)
    assert (update(queue, 0), caplog.messages) == (RouterState.STARTING, [])
    in_effect = 2
    assert update(queue, 1) is RouterState.SERVING
    update(queue, 2, PLACEMENT)
    assert update(queue, 20, PLACEMENT) is RouterState.SERVING
    assert caplog.messages == ["Serving the topic scheduler as router"]
    in_effect = None
    assert update(queue, 21, PLACEMENT) is RouterState.STEPPED_BACK
    assert caplog.messages[1:] == ["Leaving the topic scheduler to other schedulers: Placement is down"]
