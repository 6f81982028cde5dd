"""How the queue asks a worker for hosts. A worker only proposes, so the queue can claim a gang across shards."""

import json
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple, TypeVar

import msgspec

from shardsched.model.decision import Failed, Refused
from shardsched.model.fleet import PlacedInstance, Plan
from shardsched.model.request import Request

T = TypeVar("T")


class RequeueOn(IntEnum):
    """What must happen before a refused request is worth another try. Each is satisfied by the ones before it too."""

    FACTS = 0  # The shard's hosts or rules change.
    ROOM = 1  # One of its hosts has room for an instance.
    QUOTA = 2  # Something is released, in any shard.
    CHANGE = 3  # Anything is claimed or released, in any shard.
    TIME = 4  # Nothing that the ledger would show.


class Reservation(NamedTuple):
    """Room on one node that is kept for a ticket."""

    ticket: int
    node_id: int
    shard: str | None
    amounts: Mapping[str, int]
    preempts: bool
    expires_at: float


class SchedulingUnit(msgspec.Struct, frozen=True):
    """Requests that get hosts together or not at all. They may use the room that is held for the tickets `may_use`.

    `tickets` are those of the whole gang, and `elsewhere` is what other shards have just proposed for it.
    If they do not fit, the worker may look for victims, or else for the hosts that are nearest to having room.
    """

    requests: tuple[Request, ...]
    tickets: tuple[int, ...]
    priority: int = 0
    elsewhere: tuple[Plan, ...] = ()
    may_use: tuple[int, ...] = ()
    may_preempt: bool = False
    may_reserve: bool = False


class ProposeRequest(msgspec.Struct, frozen=True):
    """Each bid counts against the later ones, unless they are asked `apart`. Plans must be claimed in `seconds`."""

    bids: tuple[SchedulingUnit, ...]
    seconds: float
    noted: bool = False
    apart: bool = False


class Proposal(msgspec.Struct, frozen=True, omit_defaults=True):
    """Plans with no `refusal` can be claimed now. With one, they say where to hold room until `victims` or others go.

    `stuck` are the ids of the requests that found no host. `binds_kind` says that any bid of the same shapes would
    be refused too. `closed` are nodes where amounts were not the obstacle, so that all of each must be held.
    `pledges` name the plans to the worker's plugins, which must be told what became of them. If they
    `must_bind`, the claims are provisional until the plugins have had their say. A preemptor `holds_in_vain` if a
    node on which it holds room would no longer take it.
    """

    plans: tuple[Plan, ...] = ()
    refusal: Refused | Failed | None = None
    lack: RequeueOn = RequeueOn.TIME
    stuck: tuple[str, ...] = ()
    binds_kind: bool = False
    could_preempt: bool = False
    could_reserve: bool = False
    victims: tuple[PlacedInstance, ...] = ()
    closed: tuple[int, ...] = ()
    pledges: tuple[str, ...] = ()
    must_bind: bool = False
    holds_in_vain: bool = False


class ProposeResponse(msgspec.Struct, frozen=True):
    """None puts a bid off until the next ask. `most_free` is the most that a node has left after the plans."""

    offers: list[Proposal | None]
    most_free: dict[str, float] = {}


def kind_of(requests: Sequence[Request]) -> tuple[tuple[bytes, int], ...]:
    """Equal for bids that differ only in their ids and their instances' names."""
    return tuple((request.shape, len(request.instances)) for request in requests)


def pack(message: object) -> str:
    """Only the standard library's JSON has both infinity, for a plan's limits, and integers as wide as CPU masks."""
    return json.dumps(msgspec.to_builtins(message, str_keys=True), separators=(",", ":"))


def unpack(text: str, kind: type[T]) -> T:
    return msgspec.convert(json.loads(text), kind, str_keys=True)
