"""Asking things that may never answer."""

import math
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

from shardsched.model.errors import Unreachable

T = TypeVar("T")


class BackgroundCalls:
    """Runs each question in a thread. Whoever asks one that is still open shares it, so a hang costs one thread.

    An answer is given again for `fresh_seconds`, so that visitors cannot load the database or the workers.
    """

    def __init__(self, fresh_seconds: float) -> None:
        self._fresh_seconds = fresh_seconds
        self._lock = threading.Lock()
        self._latest: dict[Hashable, Future[Any]] = {}
        self._stale_at: dict[Hashable, float] = {}

    def ask(self, key: Hashable, question: Callable[[], T]) -> Future[T]:
        with self._lock:
            now = time.monotonic()
            for stale in [each for each, moment in self._stale_at.items() if moment <= now]:
                del self._latest[stale], self._stale_at[stale]
            if key not in self._latest:
                self._latest[key], self._stale_at[key] = Future(), math.inf
                # A daemon, unlike a pool's thread, cannot keep the process from ending.
                threading.Thread(target=self._run, args=(key, question, self._latest[key]), daemon=True).start()
            return self._latest[key]

    def _run(self, key: Hashable, question: Callable[[], T], answer: Future[T]) -> None:
        try:
            answer.set_result(question())
        except Exception as error:
            answer.set_exception(error)
        with self._lock:
            self._stale_at[key] = time.monotonic() + self._fresh_seconds


def awaited(answer: Future[T], who: str, deadline: float) -> T:
    """Raises what the question raised, or Unreachable at the deadline."""
    try:
        return answer.result(max(0, deadline - time.monotonic()))
    except TimeoutError:
        raise Unreachable(f"{who} did not answer in time") from None
