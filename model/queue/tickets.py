"""Requests that wait for room, as callers see them and as the queue's order does."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

import msgspec

from shardsched.model.decision import Failed, FunnelStep, Placement
from shardsched.model.errors import ErrorCode
from shardsched.model.request import Gang, Request, total


class TicketStatus(StrEnum):
    GATHERING = "gathering"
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
    """An instance that its owner is asked to stop and release."""

    instance: str
    host: str
    project: str | None
    priority: int
    released: bool = False


class Ticket(msgspec.Struct, frozen=True, kw_only=True):
    """Where a submitted request stands. Times are seconds since the epoch.

    While it waits, `error`, `message` and `funnel` are its latest refusal's, and `held` are the hosts on which room
    is kept for it. `wait_seconds` is the seconds from `submitted_at` to its outcome, or to now.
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
    def turned_away(cls, failure: Failed, request_id: str = "") -> "Ticket":
        return cls(status=TicketStatus.ERROR, id=request_id, error=failure.error, message=failure.message)


class Waiter(NamedTuple):
    """What waits as one: a request, or all the members of a gang. `number` rises with the time of submission."""

    number: int
    priority: int
    project: str | None
    requests: tuple[Request, ...]

    @property
    def demand(self) -> dict[str, int]:
        return total(self.requests)


class ProjectUse(NamedTuple):
    """What the fleet can hold, and what each project's instances take of it."""

    capacity: Mapping[str, int]
    used: Mapping[str | None, Mapping[str, int]]
