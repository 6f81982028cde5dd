"""Tracks the plans that a worker has decided but not yet committed. The worker treats their capacity as used.

kube-scheduler calls such plans "assumed". They let a worker decide the next batch while the last one commits. Batches
commit one at a time, in the order in which they were decided.
"""

import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from shardsched.model.hosts.fleet import NodeUsage, ShardDelta
from shardsched.model.hosts.plan import Plan


@dataclass(eq=False)
class AssumedBatch:
    """The plans of one batch, from their decision until the end of their commit."""

    plans: list[Plan] = field(default_factory=list)
    started_at: float = field(default_factory=time.monotonic)
    is_fully_committed: bool = False


class AssumedPlans:
    """The batches that are decided but not yet committed. Any thread may use this class.

    A thread holds `lock` while it reads the ledger for the host table. Another holds it from just before a batch's
    COMMIT statement until `finish`. A reader therefore finds each plan in the ledger or in `plans`, and never in both.
    A reader must be brief, because the waiting transaction keeps its database locks. The lock is re-entrant.
    """

    def __init__(self) -> None:
        self.lock = threading.Condition()
        self._batches: tuple[AssumedBatch, ...] = ()
        self._committed_usage: dict[int, NodeUsage] = {}  # By node id. The host table has not been given these yet.

    @property
    def batches(self) -> tuple[AssumedBatch, ...]:
        """The batches whose commits have not ended, oldest first."""
        return self._batches

    @property
    def last_batch(self) -> AssumedBatch | None:
        return batches[-1] if (batches := self._batches) else None

    @property
    def plans(self) -> list[Plan]:
        return [plan for batch in self._batches for plan in batch.plans]

    def start(self) -> AssumedBatch:
        """Add an empty batch. The caller must call `finish`, even after an error."""
        with self.lock:
            self._batches += (AssumedBatch(),)
            return self._batches[-1]

    def finish(self, batch: AssumedBatch, usage: Mapping[int, NodeUsage]) -> None:
        """Remove a batch. `usage` has the nodes that its transaction locked, as the transaction left them."""
        with self.lock:
            self._batches = tuple(each for each in self._batches if each is not batch)
            self._committed_usage.update(usage)
            self.lock.notify_all()

    def wait_until_first(self, batch: AssumedBatch) -> None:
        with self.lock:
            self.lock.wait_for(lambda: self._batches[0] is batch)

    def wait_until_at_most(self, batch_count: int) -> None:
        """Wait for commits to end. If the caller holds `lock`, it is released during the wait."""
        with self.lock:
            self.lock.wait_for(lambda: len(self._batches) <= batch_count)

    def add_to(self, delta: ShardDelta) -> ShardDelta:
        """Return `delta`, the changes just read from the database, with this worker's own plans in the nodes' usage.

        The caller must have held `lock` since it read the delta, and must not use the original delta again.
        """
        usage = self._committed_usage
        # The delta was read after those commits, so its usage is the newer.
        usage.update(delta.usage)
        self._committed_usage = {}
        for plan in self.plans if usage else ():
            for selection in plan.selections:
                if node_usage := usage.get(selection.node.id):
                    node_usage.add(plan.request.resources)
                    node_usage.assign(selection.assignment)
        return replace(delta, usage=usage)
