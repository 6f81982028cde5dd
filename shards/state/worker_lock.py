"""The lock that lets one thread at a time use a worker's host table and plugins."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from shardsched.shards.state.assumed_plans import AssumedPlans


class WorkerLock:
    """A thread that holds the lock may take it again."""

    def __init__(self, assumed: AssumedPlans) -> None:
        self._assumed = assumed
        self._lock = threading.RLock()
        self._held_since: float | None = None

    @property
    def is_idle(self) -> bool:
        return self._held_since is None and not self._assumed.batches

    @property
    def busy_seconds(self) -> float:
        """How long the current work has held the lock, or has waited for its commit."""
        now = time.monotonic()
        return now - min([self._held_since or now, *(batch.started_at for batch in self._assumed.batches)])

    @contextmanager
    def hold(self, *, allow_one_commit: bool = False) -> Iterator[None]:
        """Take the lock, and wait until no batch is committing.

        With `allow_one_commit`, wait only until at most one batch is committing.
        """
        with self._lock:
            outer_since = self._held_since
            self._held_since = outer_since or time.monotonic()
            try:
                self._assumed.wait_until_at_most(1 if allow_one_commit else 0)
                yield
            finally:
                self._held_since = outer_since
