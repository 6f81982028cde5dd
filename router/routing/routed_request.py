"""Tracks a request as it tries the shards of its route in turn, and says when it may fall back to the next shard.

Both `schedule` and the request queue use these rules.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from shardsched.db.history import StoredVisit
from shardsched.model.decision import Decision, Failed, Refused
from shardsched.model.errors import ErrorCode, join_messages
from shardsched.model.requests.request import Request


class ShardOrder(NamedTuple):
    """The shards to try for a request, in order."""

    route: str | None  # The name of the route that chose the shards.
    reason: str  # Why these shards were chosen, as text for the user.
    shards: tuple[str, ...]
    profile: str | None = None  # The route's default profile.
    # The shard in `shards` that is outside the request's route, if any. The request tries it because it names a host
    # there, or moves an instance from there. If that shard is "isolated" (reserved for the requests that a route sends
    # to it), the shard refuses the request.
    unrouted_shard: str | None = None

    def apply_to(self, request: Request) -> Request:
        """Return the request as the workers get it."""
        request = request.with_unrouted_shard(self.unrouted_shard)
        if self.profile is None or request.profile is not None:
            return request
        return msgspec.structs.replace(request, profile=self.profile)


@dataclass(eq=False, slots=True)
class RoutedRequest:
    request: Request
    shards: tuple[str, ...]  # The shards that remain to be tried, starting with the current one.
    shard_order: ShardOrder = ShardOrder(None, "it could not be routed", ())  # noqa: RUF009
    decision: Decision | None = None
    refusals: list[Refused | Failed] = field(default_factory=list)
    visits: list[StoredVisit] = field(default_factory=list)  # What happened in each shard so far, for the history.
    # True if `decision` is a failure that the router produced because no worker answered. The same request may have
    # been sent and placed earlier. No worker has checked for that, so the router must look in the database.
    no_worker_answered: bool = False
    short_of_quota: bool = False  # True if the project's requests in one `schedule` call exceed its remaining quota.
    is_deferred: bool = False  # True while a worker has the request and is waiting for a slow plugin.
    # For the current shard only: how often the request was sent and got no decision, and whether a worker timed out.
    resends: int = 0
    timed_out: bool = False

    @classmethod
    def start(cls, request: Request, order: ShardOrder | Failed) -> "RoutedRequest":
        if isinstance(order, Failed):
            return cls(request, (), decision=order)
        return cls(order.apply_to(request), order.shards, order)

    def can_fall_back(self, refusal: Refused | Failed) -> bool:
        """Return whether the request may try its next shard.

        It may not if a worker timed out and the shard's reply is `Failed`, because that worker may already have placed
        the request.
        """
        may_already_be_placed = self.timed_out and isinstance(refusal, Failed)
        return len(self.shards) > 1 and allows_fallback(refusal) and not may_already_be_placed

    def fall_back(self) -> None:
        self.shards, self.resends, self.timed_out = self.shards[1:], 0, False


def allows_fallback(refusal: Refused | Failed) -> bool:
    """Return whether another shard might place a request that got this reply."""
    if isinstance(refusal, Refused):
        return refusal.error is not ErrorCode.OVER_QUOTA
    return refusal.error is ErrorCode.SHARD_UNAVAILABLE


def combine_refusals(refusals: Sequence[Refused | Failed]) -> Refused | Failed:
    """Merge the shards' replies into one. A failure wins over a refusal, as the failed shard might have had room."""
    failures = [refusal for refusal in refusals if isinstance(refusal, Failed)]
    chosen = failures[-1] if failures else refusals[0]
    other_messages = [refusal.message for refusal in refusals if refusal is not chosen]
    if not other_messages:
        return chosen
    return msgspec.structs.replace(chosen, message=join_messages([chosen.message, *other_messages]))
