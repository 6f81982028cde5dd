"""Two views of a queued request: a `Ticket` for callers, and a `Waiter` for the plugins that order the queue."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

import msgspec

from shardsched.model.decision import Failed, FunnelStep, Placement
from shardsched.model.errors import ErrorCode
from shardsched.model.requests.request import Gang, Request, total_resources


class TicketStatus(StrEnum):
    GATHERING = "gathering"  # The request belongs to a gang, some of whose requests have not been submitted yet.
    WAITING = "waiting"
    PLACED = "placed"
    CANCELLED = "cancelled"
    TIMED_OUT = "timed_out"
    ERROR = "error"
    UNKNOWN = "unknown"

    @property
    def is_open(self) -> bool:
        return self in (TicketStatus.GATHERING, TicketStatus.WAITING)


class Victim(msgspec.Struct, frozen=True):
    """A preempted instance, which its owner is asked to stop and release."""

    instance: str
    host: str
    project: str | None
    priority: int
    released: bool = False


class Ticket(msgspec.Struct, frozen=True, kw_only=True):
    """The state of a submitted request. Times are seconds since the epoch.

    While the request waits, `error`, `message` and `funnel` (the host count after each filter) describe its latest
    refusal, and `held` lists the hosts on which capacity is set aside for the request.
    `wait_seconds` runs from `submitted_at` to the request's outcome, or to now.
    """

    status: TicketStatus
    id: str
    instances: tuple[str, ...] = ()
    resources: dict[str, int] = {}
    project: str | None = None
    priority: int = 0
    gang: Gang | None = None
    submitted_at: float | None = None
    wait_seconds: float = 0.0
    attempts: int = 0
    shard: str | None = None
    placements: tuple[Placement, ...] = ()
    error: ErrorCode | None = None
    message: str = ""
    funnel: tuple[FunnelStep, ...] = ()
    held: tuple[str, ...] = ()
    held_until: float | None = None
    victims: tuple[Victim, ...] = ()

    @classmethod
    def from_failure(cls, failure: Failed, request_id: str = "") -> "Ticket":
        return cls(status=TicketStatus.ERROR, id=request_id, error=failure.error, message=failure.message)


class Waiter(NamedTuple):
    """A queued request or gang, as queue-order plugins see it. `number` increases with the time of submission."""

    number: int
    priority: int
    project: str | None
    requests: tuple[Request, ...]

    @property
    def demand(self) -> dict[str, int]:
        return total_resources(self.requests)


class ProjectUse(NamedTuple):
    """The fleet's total capacity, and each project's usage."""

    capacity: Mapping[str, int]
    used: Mapping[str | None, Mapping[str, int]]
