"""Runs calls that may hang in background threads, so that the status server can stop waiting for them."""

import math
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

from shardsched.concurrency.threads import run_in_thread
from shardsched.model.errors import Unreachable

T = TypeVar("T")


class BackgroundCalls:
    """Runs calls by key. Concurrent requests for one key share a call, so a hang costs one thread.

    A result is cached for `fresh_seconds`, so that HTTP clients cannot overload the database or the workers.
    """

    def __init__(self, fresh_seconds: float) -> None:
        self._fresh_seconds = fresh_seconds
        self._lock = threading.Lock()
        self._latest: dict[Hashable, Future[Any]] = {}
        self._stale_at: dict[Hashable, float] = {}

    def submit(self, key: Hashable, call: Callable[[], T]) -> Future[T]:
        with self._lock:
            now = time.monotonic()
            for stale in [each for each, stale_at in self._stale_at.items() if stale_at <= now]:
                del self._latest[stale], self._stale_at[stale]
            if key not in self._latest:
                self._latest[key], self._stale_at[key] = run_in_thread(lambda: self._run(key, call)), math.inf
            return self._latest[key]

    def _run(self, key: Hashable, call: Callable[[], T]) -> T:
        try:
            return call()
        finally:
            with self._lock:
                self._stale_at[key] = time.monotonic() + self._fresh_seconds


def wait_for(future: Future[T], callee: str, deadline: float) -> T:
    """Return the call's result or raise its error. Raises Unreachable at the deadline."""
    try:
        return future.result(max(0, deadline - time.monotonic()))
    except TimeoutError:
        raise Unreachable(f"{callee} did not answer in time") from None
