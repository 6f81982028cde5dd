"""Tests the pacing of replies to calls that fail together, with a fixed clock."""

from types import SimpleNamespace

import pytest

from shardsched.router.dispatch import pacing

NOW = 100.0


@pytest.fixture
def pause(monkeypatch):
    pacer, slept = pacing.ReplyPacer(), []
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: NOW, sleep=slept.append))

    def pause_of(waited=3.0, left=50.0):
        slept.clear()
        pacer.wait_for_turn(NOW - waited, NOW + left)
        return sum(slept)

    return pause_of


def test_calls_that_fail_together_are_answered_at_intervals_with_a_bounded_delay(pause):
    pauses = [pause() for _ in range(300)]
    assert pauses[:3] == pytest.approx([0, 0.015, 0.03])
    assert 1.9 < max(pauses) <= 2


def test_a_call_that_failed_at_once_or_is_near_its_deadline_is_not_delayed(pause):
    pause()
    assert (pause(waited=0.01), pause(left=0.01)) == (0, 0)
    assert pause() == pytest.approx(0.015)
