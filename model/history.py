"""What became of a request, as `why` tells it afterwards."""

from collections.abc import Iterable

import msgspec

from shardsched.model.decision import Decision, FunnelStep, Share
from shardsched.model.errors import ErrorCode
from shardsched.model.queue.tickets import Ticket
from shardsched.model.request import Request


class RunnerUp(msgspec.Struct, frozen=True):
    host: str
    score: float


class Choice(msgspec.Struct, frozen=True):
    """Why an instance got its host, of the `passed` that could take it among the shard's `hosts`.

    `runners_up` are those that were ranked to find alternates, which is done for a request's last instance.
    """

    instance: str
    host: str
    hosts: int
    passed: int
    score: float
    shares: tuple[Share, ...]
    runners_up: tuple[RunnerUp, ...]


class Visit(msgspec.Struct, frozen=True):
    """A request's stay in one shard. `error` is None if it was placed there.

    `attempts` counts the times that `worker` decided it: more than one means that a claim lost a race.
    `resends` counts the times that the router had to take it back from a worker.
    """

    shard: str
    worker: str | None
    attempts: int
    resends: int
    error: ErrorCode | None
    message: str
    funnel: tuple[FunnelStep, ...]


class Account(msgspec.Struct, frozen=True):
    """One answer to one request. `answered_at` is in seconds since the epoch.

    `shards` are those that the route allowed, in order, and `visits` those that were tried.
    A placement has no `choices` if the request was a repeat, and got its earlier hosts.
    `operation` is the command, such as `schedule` or `move`, or `lapse` for a lease or a move that ran out.
    A request that was submitted has its `ticket`, and no `decision` before its first attempt or once it is cancelled.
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


# What follows is made for every request, so it is plain tuples, and becomes the types above only when asked for.

# Hosts in the shard, hosts that passed, the fields of each Share, and the fields of each RunnerUp.
ScoreDetails = tuple[int, int, list[tuple[str, float, float, float]], list[tuple[str, float]]]
# A worker's word on one request: its attempts, and the grounds of each instance that it placed.
DecisionDetails = tuple[int, tuple[ScoreDetails, ...]]

encode_details = msgspec.msgpack.Encoder().encode
decode_details = msgspec.msgpack.Decoder(DecisionDetails).decode


def ids_of(requests: Iterable[Request]) -> str:
    """For a log line about several requests, so that a search for any one of them finds it."""
    return ", ".join(repr(request.id) for request in requests)
