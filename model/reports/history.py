"""The record of what happened to a request, as `why` and `history` return it."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from shardsched.model.decision import Decision, FunnelStep, Placed, Refused, WeigherShare
from shardsched.model.errors import ErrorCode
from shardsched.model.hosts.plan import ScoreDetails
from shardsched.model.queue.tickets import Ticket
from shardsched.model.requests.request import Request


class RunnerUp(msgspec.Struct, frozen=True):
    host: str
    score: float


class HostChoice(msgspec.Struct, frozen=True):
    """Why an instance got its host."""

    instance: str
    host: str
    hosts: int  # The number of hosts in the shard.
    passed: int  # The number of hosts that passed the filters.
    score: float
    shares: tuple[WeigherShare, ...]  # Each weigher's contribution to `score`.
    runners_up: tuple[RunnerUp, ...]  # The hosts ranked as alternates. Only a request's last instance has any.


class ShardVisit(msgspec.Struct, frozen=True):
    """One shard's attempt to place a request."""

    shard: str
    worker: str | None
    attempts: int  # How often the worker chose hosts. More than 1 means that a claim conflicted with another.
    resends: int  # How often the router sent the request to a worker and got no decision.
    # None if the shard chose hosts. In Nova mode, the claim in Placement may still have failed.
    error: ErrorCode | None
    message: str
    funnel: tuple[FunnelStep, ...]  # The number of hosts left after each filter.


class HistoryRecord(msgspec.Struct, frozen=True):
    """One answer to a request. The public name of this class is `api.Account`.

    `answered_at` is in seconds since the epoch. `seconds` is how long the answer took.
    `shards` lists the shards that the route allowed, in order. `visits` covers the shards that were tried.
    If the request repeats an earlier one, it gets the same hosts again, so `choices` is empty.
    `operation` is the command, such as `schedule` or `move`. It is `lapse` if the record is for the expiry of a lease
    or of an unconfirmed move. In Nova mode, `operation` is Nova's operation, such as `boot` or `evacuate`, or `move` if
    the kind of move is not known.
    For a queued request, `ticket` is set, and `decision` is None before the first attempt and after a cancellation.
    `source_host` is the host that the instance was on, and `reason` says why the operation was started, if known.
    `cause` is the filter that removed the last hosts, or else the error's code. It is None if the request succeeded.
    """

    request_id: str
    instances: tuple[str, ...]
    resources: dict[str, int]
    flavor: str | None
    project: str | None
    answered_at: float
    seconds: float
    route: str | None
    route_reason: str
    shards: tuple[str, ...]
    visits: tuple[ShardVisit, ...]
    decision: Decision | None
    choices: tuple[HostChoice, ...]
    operation: str = "schedule"
    ticket: Ticket | None = None
    zone: str | None = None
    source_host: str | None = None
    reason: str | None = None
    cause: str | None = None


class Operation(NamedTuple):
    """What a request is for, and the host that its instance is on, if any."""

    name: str = "schedule"
    source_host: str | None = None


class HistoryFilter(NamedTuple):
    """Selects records of the history. Times are seconds since the epoch. Empty `projects` or `flavors` match all."""

    failures_only: bool = False
    since: float = -math.inf
    until: float = math.inf
    projects: frozenset[str] = frozenset()
    flavors: frozenset[str] = frozenset()

    def matches(self, answered_at: float, project: str | None, flavor: str | None, decision: Decision | None) -> bool:
        return (
            self.since <= answered_at <= self.until
            and not (self.failures_only and isinstance(decision, Placed))
            and (not self.projects or project in self.projects)
            and (not self.flavors or flavor in self.flavors)
        )


def cause_of(decision: Decision | None) -> str | None:
    """Return `HistoryRecord.cause`: the filter that removed the last hosts, or else the error's code."""
    if decision is None or isinstance(decision, Placed):
        return None
    return decision.funnel[-1].step if isinstance(decision, Refused) and decision.funnel else decision.error.value


# A worker's number of attempts at one request, and the scores of each instance that it placed. The history stores this
# compact form, and `why` converts it to the types above.
DecisionDetails = tuple[int, tuple[ScoreDetails, ...]]

decode_details = msgspec.msgpack.Decoder(DecisionDetails).decode


def encode_details(attempts: int, encoded_scores: Iterable[bytes]) -> bytes:
    """Encode DecisionDetails. The scores are already encoded, so `Raw` copies them unchanged."""
    return msgspec.msgpack.encode((attempts, list(map(msgspec.Raw, encoded_scores))))


def ids_of(requests: Iterable[Request]) -> str:
    """Format request ids for a log line, so that a search for any one of them finds the line."""
    return ", ".join(repr(request.id) for request in requests)
