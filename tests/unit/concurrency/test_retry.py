"""Backoff and retry, on a clock that only `sleep` advances."""

from types import SimpleNamespace

import pytest

from shardsched.concurrency import retry as module
from shardsched.concurrency.retry import Backoff, retry


@pytest.fixture
def sleeps(monkeypatch):
    slept = []
    monkeypatch.setattr(module, "time", SimpleNamespace(sleep=slept.append, monotonic=lambda: sum(slept)))
    monkeypatch.setattr(module, "random", SimpleNamespace(uniform=max))
    return slept


def test_pauses_double_up_to_the_longest_and_end_before_the_deadline(sleeps):
    backoff = Backoff(1, 4, deadline=14)
    while backoff.pause():
        pass
    assert sleeps == [1, 2, 4, 4]


def test_retry_returns_the_first_result(sleeps):
    divisors = iter([0, 0, 2])
    assert retry(lambda: 6 / next(divisors), ZeroDivisionError, Backoff(1)) == 3
    assert sleeps == [1, 1]


@pytest.mark.parametrize(("retried", "expected"), [(ZeroDivisionError, [1, 1]), (KeyError, [])])
def test_retry_raises_a_listed_error_at_the_deadline_and_any_other_at_once(sleeps, retried, expected):
    with pytest.raises(ZeroDivisionError):
        retry(lambda: 1 / 0, retried, Backoff(1, deadline=3))
    assert sleeps == expected
