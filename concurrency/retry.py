"""Retries with a deadline and exponential backoff."""

import math
import random
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Backoff:
    """The pauses between the attempts of one operation. `deadline` is on the monotonic clock.

    Pauses double from `first` up to `longest` seconds, with full jitter so that callers do not retry together.
    Without `longest`, every pause lasts exactly `first` seconds.
    """

    def __init__(self, first: float, longest: float | None = None, *, deadline: float = math.inf) -> None:
        self._next_pause, self._longest, self._deadline = first, longest, deadline

    def pause(self) -> bool:
        """Sleep until the next attempt. If the pause might reach the deadline, return False without sleeping."""
        if time.monotonic() + self._next_pause >= self._deadline:
            return False
        time.sleep(self._next_pause if self._longest is None else random.uniform(0, self._next_pause))
        self._next_pause = min(2 * self._next_pause, self._longest or self._next_pause)
        return True


def retry(attempt: Callable[[], T], errors: type[Exception] | tuple[type[Exception], ...], backoff: Backoff) -> T:
    """Call `attempt` until it raises none of `errors`. At the backoff's deadline, raise the last error."""
    while True:
        try:
            return attempt()
        except errors:
            if not backoff.pause():
                raise
