"""Writes to Placement. Those that wait travel together, since a consumer costs far less than a call."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from shardsched.adapters.nova.placement.client import Claim, Declined, NoRoom, Placement

# Few calls at once make for large batches. More are opened only for batches that are already full.
_USUAL_FLIGHTS = 2
_MOST_FLIGHTS = 16
_BATCH_CONSUMERS = 32
# Giving up on a write leaves its outcome unknown, so even one sent at the deadline gets this long.
_LEAST_SECONDS = 10.0
_LONGEST_TURN_SECONDS = 0.5


class TooLate(Declined):
    """The deadline passed before the claims were sent."""


@dataclass(eq=False)
class _Order:
    claims: Sequence[Claim]
    deadline: float
    request_id: str | None
    outcome: Future[None] = field(default_factory=Future)


class ClaimQueue:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._lock = threading.Condition()
        self._waiting: deque[_Order] = deque()
        self._flights = 0
        self._threads = ThreadPoolExecutor(_MOST_FLIGHTS, "placement")

    def write(self, claims: Sequence[Claim], deadline: float, request_id: str | None = None) -> None:
        """As `Placement.write`: these claims are written all or none, and never fail for another request's sake."""
        order = _Order(claims, deadline, request_id)
        with self._lock:
            self._waiting.append(order)
            is_backed_up = len(self._waiting) >= _BATCH_CONSUMERS and self._flights < _MOST_FLIGHTS
            if self._flights < _USUAL_FLIGHTS or is_backed_up:
                self._flights += 1
                self._threads.submit(self._fly)
        order.outcome.result()

    def await_turn(self, deadline: float) -> None:
        """While others wait for Placement, a request loses little by waiting here, and is then decided in a batch."""
        with self._lock:
            if self._waiting and self._flights >= _USUAL_FLIGHTS:
                self._lock.wait(min(_LONGEST_TURN_SECONDS, (deadline - time.monotonic()) / 2))

    def close(self) -> None:
        self._threads.shutdown()

    def _fly(self) -> None:
        while batch := self._take():
            self._send(batch)

    def _take(self) -> list[_Order]:
        """An empty batch ends the flight."""
        batch: list[_Order] = []
        consumers: set[str] = set()
        with self._lock:
            while self._waiting:
                more = {claim.consumer for claim in self._waiting[0].claims}
                if batch and (len(consumers) + len(more) > _BATCH_CONSUMERS or consumers & more):
                    break
                batch.append(self._waiting.popleft())
                consumers |= more
            if not batch:
                self._flights -= 1
            self._lock.notify_all()
        return batch

    def _send(self, orders: list[_Order]) -> None:
        now = time.monotonic()
        for order in orders:
            if order.deadline <= now:
                order.outcome.set_exception(TooLate("Placement is too slow for the claims that are waiting"))
        if not (orders := [order for order in orders if order.deadline > now]):
            return
        timeout = max(_LEAST_SECONDS, *(order.deadline - now for order in orders))
        try:
            claims = [claim for order in orders for claim in order.claims]
            self._placement.write(claims, timeout, None if orders[1:] else orders[0].request_id)
        except Exception as error:
            if isinstance(error, Declined) and orders[1:]:
                for part in _split(orders, error):
                    self._send(part)
            else:
                for order in orders:
                    order.outcome.set_exception(error)
        else:
            for order in orders:
                order.outcome.set_result(None)


def _split(orders: list[_Order], error: Declined) -> tuple[list[_Order], list[_Order]]:
    """Placement refuses a batch whole, and at best names a provider. The likely innocent go first."""
    provider = error.provider if isinstance(error, NoRoom) else None
    suspects = [order for order in orders if any(provider in claim.shares for claim in order.claims)]
    if 0 < len(suspects) < len(orders):
        return [order for order in orders if order not in suspects], suspects
    return orders[: len(orders) // 2], orders[len(orders) // 2 :]
