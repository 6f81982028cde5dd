"""Combines concurrent allocation writes into one call, which costs Placement far less than separate calls.

Two concurrent calls that name the same provider, such as a shared disk, conflict on its generation, and Placement must
repeat one of them. So if a running call uses a write's provider, the write waits, and then joins the next call.
"""

import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property

from shardsched.adapters.nova.placement.client import AllocationWrite, NoCapacity, PlacementClient, PlacementRejected

# Fewer sender threads mean larger batches, so extra senders run only while a full batch is waiting.
_NORMAL_SENDERS = 2
_MAX_SENDERS = 16
# The more allocations a call has, the longer Placement takes. A plain boot has three allocations. Raising this limit
# would save little more time, and a batch would keep one of Placement's processes busy while the others have no work.
_BATCH_ALLOCATIONS = 96
# A timeout leaves a write's outcome unknown, so a write gets this long even if its deadline is sooner.
_MIN_TIMEOUT_SECONDS = 10.0
_MAX_PAUSE_SECONDS = 0.5
# A call that hangs delays other writes to its providers by no more than this.
_MAX_PROVIDER_WAIT_SECONDS = 2.0


@dataclass(eq=False)
class _PendingWrite:
    claims: Sequence[AllocationWrite]
    deadline: float
    request_id: str
    result: Future[None] = field(default_factory=Future)

    @property
    def providers(self) -> set[str]:
        return {provider for claim in self.claims for provider in claim.amounts_by_provider}

    @cached_property
    def allocation_count(self) -> int:
        """The number of Placement's allocations, each of which is one resource class from one provider."""
        return sum(len(amounts) for claim in self.claims for amounts in claim.amounts_by_provider.values())


class WriteBatcher:
    def __init__(self, placement: PlacementClient) -> None:
        self._placement = placement
        self._lock = threading.Lock()
        self._has_work, self._batch_taken = threading.Condition(self._lock), threading.Condition(self._lock)
        self._waiting: list[_PendingWrite] = []
        self._providers_in_flight: Counter[str] = Counter()
        self._senders = 0
        self._threads = ThreadPoolExecutor(_MAX_SENDERS, "placement")

    def write(self, claims: Sequence[AllocationWrite], deadline: float, request_id: str) -> None:
        """Write the allocations atomically. Another request in the same batch never makes this write fail."""
        write = _PendingWrite(claims, deadline, request_id)
        with self._lock:
            self._waiting.append(write)
            # Wake a sender that is waiting for a busy provider, because this write may need only other providers.
            self._has_work.notify()
            if self._senders < self._senders_needed():
                self._senders += 1
                self._threads.submit(self._run_sender)
        write.result.result()

    def pause_if_backlogged(self, deadline: float) -> None:
        """Call this before scheduling a request. It pauses while earlier writes are queued.

        The pause costs nothing, as the request's write would queue too. Paused requests are then scheduled together.
        """
        with self._lock:
            if self._waiting and self._senders >= _NORMAL_SENDERS:
                self._batch_taken.wait(min(_MAX_PAUSE_SECONDS, (deadline - time.monotonic()) / 2))

    def close(self) -> None:
        self._threads.shutdown()

    def _run_sender(self) -> None:
        while batch := self._next_batch():
            self._send(batch)
            with self._lock:
                self._providers_in_flight -= _count_providers(batch)

    def _next_batch(self) -> list[_PendingWrite]:
        """Take the next writes from the queue. An empty batch ends the calling sender."""
        with self._lock:
            self._has_work.wait_for(lambda: not self._waiting or self._without_conflicts(), _MAX_PROVIDER_WAIT_SECONDS)
            is_sender_needed = self._senders <= self._senders_needed()
            batch = _first_batch(self._without_conflicts() or self._waiting) if is_sender_needed else []
            self._waiting = [write for write in self._waiting if write not in batch]
            self._providers_in_flight += _count_providers(batch)
            if not batch:
                self._senders -= 1
            self._has_work.notify_all()
            self._batch_taken.notify_all()
        return batch

    def _senders_needed(self) -> int:
        is_batch_full = sum(write.allocation_count for write in self._waiting) >= _BATCH_ALLOCATIONS
        return _MAX_SENDERS if is_batch_full else _NORMAL_SENDERS

    def _without_conflicts(self) -> list[_PendingWrite]:
        return [write for write in self._waiting if self._providers_in_flight.keys().isdisjoint(write.providers)]

    def _send(self, writes: list[_PendingWrite]) -> None:
        now = time.monotonic()
        for write in writes:
            if write.deadline <= now:
                expired = PlacementRejected("Placement is too slow, and the request timed out in the queue")
                write.result.set_exception(expired)
        if not (writes := [write for write in writes if write.deadline > now]):
            return
        timeout = max(_MIN_TIMEOUT_SECONDS, *(write.deadline - now for write in writes))
        try:
            claims = [claim for write in writes for claim in write.claims]
            self._placement.write(claims, timeout, writes[0].request_id if len(writes) == 1 else None)
        except Exception as error:
            if isinstance(error, PlacementRejected) and len(writes) > 1:
                for part in _split(writes, error):
                    self._send(part)
            else:
                for write in writes:
                    write.result.set_exception(error)
        else:
            for write in writes:
                write.result.set_result(None)


def _first_batch(writes: Sequence[_PendingWrite]) -> list[_PendingWrite]:
    """Return as many of the first writes as fit in one call. A call must not name a consumer twice."""
    batch: list[_PendingWrite] = []
    consumers: set[str] = set()
    allocation_count = 0
    for write in writes:
        next_consumers = {claim.consumer for claim in write.claims}
        allocation_count += write.allocation_count
        if batch and (allocation_count > _BATCH_ALLOCATIONS or consumers & next_consumers):
            break
        batch.append(write)
        consumers |= next_consumers
    return batch


def _count_providers(writes: Sequence[_PendingWrite]) -> Counter[str]:
    return Counter(provider for write in writes for provider in write.providers)


def _split(writes: list[_PendingWrite], error: PlacementRejected) -> tuple[list[_PendingWrite], list[_PendingWrite]]:
    """Split a rejected batch in two. If the error names a provider, the second part has that provider's writes."""
    provider = error.provider if isinstance(error, NoCapacity) else None
    suspects = [write for write in writes if provider in write.providers]
    if 0 < len(suspects) < len(writes):
        return [write for write in writes if write not in suspects], suspects
    return writes[: len(writes) // 2], writes[len(writes) // 2 :]
