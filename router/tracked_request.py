"""A request that its caller may have decided several times, and may still fail afterwards, as Nova's may."""

import time
from typing import TYPE_CHECKING

from shardsched.model.decision import Decision, Failed, Placed
from shardsched.model.errors import ErrorCode
from shardsched.model.request import Request
from shardsched.router.routing.ordering import RoutedRequest

if TYPE_CHECKING:
    from shardsched.router.router import Router


class TrackedRequest:
    """The metrics and the history hear only of its end. `stand_in` names it there if it is never decided."""

    def __init__(self, router: "Router", stand_in: Request) -> None:
        self._router, self._started = router, time.monotonic()
        self._trips = [RoutedRequest(stand_in, ())]
        self._itineraries: list[object] = [None]

    def schedule(self, request: Request, deadline: float) -> Decision:
        self._trips, itineraries = self._router.decide([request], deadline)
        self._itineraries = list(itineraries)
        return next(trip.decision for trip in self._trips if trip.decision)

    def fail(self, code: ErrorCode, message: str) -> None:
        """If the cause is the last decision, that stands, with its funnel."""
        [trip] = self._trips
        if trip.decision is None or isinstance(trip.decision, Placed) or trip.decision.message != message:
            trip.decision = Failed(code, message, trip.decision.shard if trip.decision else None)

    def end(self) -> None:
        self._router.account(self._trips, self._itineraries, time.monotonic() - self._started)
