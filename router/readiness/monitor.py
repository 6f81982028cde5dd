"""Runs the readiness checks in the background, and keeps their latest results."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Final

from shardsched.concurrency.periodic import PeriodicTasks
from shardsched.model.reports.readiness import ReadinessCheck, ReadinessProblem

# A check that is overdue by this long is reported as not answering.
_CHECK_TIMEOUT_SECONDS: Final = 10.0
_STOP_TIMEOUT_SECONDS: Final = 0.5


class ReadinessMonitor:
    """Runs each check on its own thread, so that a check which hangs is reported and delays no other check."""

    def __init__(self, checks: Sequence[ReadinessCheck]) -> None:
        self._checks = checks
        self._results: dict[ReadinessCheck, Sequence[ReadinessProblem]] = {}
        self._answered_at = dict.fromkeys(checks, time.monotonic())
        self._tasks = PeriodicTasks()
        for check in checks:
            self._tasks.start(f"check {check.subject}", check.interval, partial(self._run, check), run_at_once=True)

    def problems(self) -> tuple[ReadinessProblem, ...]:
        now = time.monotonic()
        problems: list[ReadinessProblem] = []
        for check in self._checks:
            if now - self._answered_at[check] > check.interval + _CHECK_TIMEOUT_SECONDS:
                problems.append(_no_answer(check))
            else:
                unchecked = ReadinessProblem("unchecked", f"{check.subject} has not been checked yet")
                problems += self._results.get(check, [unchecked])
        return tuple(dict.fromkeys(problems))

    def close(self) -> None:
        self._tasks.stop(_STOP_TIMEOUT_SECONDS)

    def _run(self, check: ReadinessCheck) -> None:
        try:
            self._results[check] = check.run()
        except Exception:
            # The error's text may include a user name, so it goes only to the log.
            self._results[check] = [_no_answer(check)]
            raise
        finally:
            self._answered_at[check] = time.monotonic()


def _no_answer(check: ReadinessCheck) -> ReadinessProblem:
    return ReadinessProblem(check.kind, f"{check.subject} does not answer")
