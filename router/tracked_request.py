"""Tracks a request that may be scheduled several times and may still fail afterwards, as one from Nova can."""

import time
from collections.abc import Callable, Sequence

from shardsched.model.decision import Decision, Failed, Refused
from shardsched.model.errors import ErrorCode
from shardsched.model.request import Request
from shardsched.router.routing.routed_request import RoutedRequest


class TrackedRequest:
    """Reports only the final outcome to the metrics and the history.

    If the request is never scheduled, `placeholder` represents it there.
    """

    def __init__(
        self,
        placeholder: Request,
        decide: Callable[[Sequence[Request], float], list[RoutedRequest]],
        record: Callable[[Sequence[RoutedRequest], float], None],
    ) -> None:
        self._decide, self._record, self._started = decide, record, time.monotonic()
        self._routed = RoutedRequest(placeholder, ())

    @property
    def refusals(self) -> Sequence[Refused | Failed]:
        """The replies of the shards that did not place the request in the last `schedule`, first tried first."""
        return self._routed.refusals

    def schedule(self, request: Request, deadline: float) -> Decision:
        [self._routed] = self._decide([request], deadline)
        assert self._routed.decision
        return self._routed.decision

    def fail(self, code: ErrorCode, message: str) -> None:
        """Replace the last decision with a failure that has another cause."""
        previous = self._routed.decision
        self._routed.decision = Failed(code, message, previous.shard if previous else None)

    def end(self) -> None:
        self._record([self._routed], time.monotonic() - self._started)
