"""The record of what happened to a request, as `why` returns it."""

from collections.abc import Iterable

import msgspec

from shardsched.model.decision import Decision, FunnelStep, Share
from shardsched.model.errors import ErrorCode
from shardsched.model.fleet import ScoreDetails
from shardsched.model.queue.tickets import Ticket
from shardsched.model.request import Request


class RunnerUp(msgspec.Struct, frozen=True):
    host: str
    score: float


class Choice(msgspec.Struct, frozen=True):
    """Why an instance got its host. The shard had `hosts` hosts, of which `passed` passed the filters.

    `runners_up` are the hosts that were ranked as alternates, which is done only for a request's last instance.
    """

    instance: str
    host: str
    hosts: int
    passed: int
    score: float
    shares: tuple[Share, ...]
    runners_up: tuple[RunnerUp, ...]


class Visit(msgspec.Struct, frozen=True):
    """What happened to a request in one shard. `error` is None if it was placed there.

    `attempts` is how often `worker` decided the request, so more than one means that a claim lost a race. `resends` is
    how often the router sent it to a worker and got no decision.
    """

    shard: str
    worker: str | None
    attempts: int
    resends: int
    error: ErrorCode | None
    message: str
    funnel: tuple[FunnelStep, ...]


class Account(msgspec.Struct, frozen=True):
    """The history record of one answer to a request. `answered_at` is in seconds since the epoch.

    `shards` are those that the route allowed, in order, and `visits` are those that were tried. A repeated request gets
    its earlier hosts, and so has no `choices`. `operation` is the command, such as `schedule` or `move`, or `lapse` for
    an expired lease or move. A submitted request has its `ticket`, and has no `decision` before its first attempt or
    after it is cancelled.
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
    visits: tuple[Visit, ...]
    decision: Decision | None
    choices: tuple[Choice, ...]
    operation: str = "schedule"
    ticket: Ticket | None = None


# These details are built for every request, so they are plain tuples. Only `why` converts them to the types above.

# A worker's number of attempts at one request, and the scores of each instance that it placed.
DecisionDetails = tuple[int, tuple[ScoreDetails, ...]]

encode_details = msgspec.msgpack.Encoder().encode
decode_details = msgspec.msgpack.Decoder(DecisionDetails).decode


def ids_of(requests: Iterable[Request]) -> str:
    """Format request ids for a log line, so that a search for any one of them finds the line."""
    return ", ".join(repr(request.id) for request in requests)
