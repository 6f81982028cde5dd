"""Combines concurrent allocation writes into one call, which costs Placement far less than separate calls."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from shardsched.adapters.nova.placement.client import AllocationWrite, NoCapacity, PlacementClient, PlacementRejected

# Fewer sender threads mean larger batches, so extra senders start only when a full batch is waiting.
_NORMAL_SENDERS = 2
_MAX_SENDERS = 16
_BATCH_CONSUMERS = 32
# A timeout leaves a write's outcome unknown, so even a write sent just before its deadline gets this timeout.
_MIN_TIMEOUT_SECONDS = 10.0
_MAX_THROTTLE_SECONDS = 0.5


@dataclass(eq=False)
class _PendingWrite:
    claims: Sequence[AllocationWrite]
    deadline: float
    request_id: str
    result: Future[None] = field(default_factory=Future)


class WriteBatcher:
    def __init__(self, placement: PlacementClient) -> None:
        self._placement = placement
        self._lock = threading.Condition()
        self._waiting: deque[_PendingWrite] = deque()
        self._senders = 0
        self._threads = ThreadPoolExecutor(_MAX_SENDERS, "placement")

    def write(self, claims: Sequence[AllocationWrite], deadline: float, request_id: str) -> None:
        """Write the allocations atomically. Another request in the same batch never makes this write fail."""
        write = _PendingWrite(claims, deadline, request_id)
        with self._lock:
            self._waiting.append(write)
            is_backed_up = len(self._waiting) >= _BATCH_CONSUMERS and self._senders < _MAX_SENDERS
            if self._senders < _NORMAL_SENDERS or is_backed_up:
                self._senders += 1
                self._threads.submit(self._run_sender)
        write.result.result()

    def pause_if_backlogged(self, deadline: float) -> None:
        """Delay a request while writes are queued. Its write would wait anyway, and delayed requests form a batch."""
        with self._lock:
            if self._waiting and self._senders >= _NORMAL_SENDERS:
                self._lock.wait(min(_MAX_THROTTLE_SECONDS, (deadline - time.monotonic()) / 2))

    def close(self) -> None:
        self._threads.shutdown()

    def _run_sender(self) -> None:
        while batch := self._next_batch():
            self._send(batch)

    def _next_batch(self) -> list[_PendingWrite]:
        """Take the next writes from the queue. An empty batch ends the calling sender."""
        batch: list[_PendingWrite] = []
        consumers: set[str] = set()
        with self._lock:
            while self._waiting:
                next_consumers = {claim.consumer for claim in self._waiting[0].claims}
                if batch and (len(consumers) + len(next_consumers) > _BATCH_CONSUMERS or consumers & next_consumers):
                    break
                batch.append(self._waiting.popleft())
                consumers |= next_consumers
            if not batch:
                self._senders -= 1
            self._lock.notify_all()
        return batch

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


def _split(writes: list[_PendingWrite], error: PlacementRejected) -> tuple[list[_PendingWrite], list[_PendingWrite]]:
    """Split a rejected batch in two. If the error names a provider, the second part has that provider's writes."""
    provider = error.provider if isinstance(error, NoCapacity) else None
    suspects = [write for write in writes if any(provider in claim.amounts_by_provider for claim in write.claims)]
    if 0 < len(suspects) < len(writes):
        return [write for write in writes if write not in suspects], suspects
    return writes[: len(writes) // 2], writes[len(writes) // 2 :]
