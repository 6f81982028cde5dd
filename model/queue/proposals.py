"""The messages in which workers propose hosts for queued requests.

The router, not the worker, makes the claims on the proposed hosts. A gang (requests that are placed together or not at
all) can therefore span shards. Each queued request is identified by a ticket number. To "nominate" capacity is to set
it aside for a queued request until other instances leave.
"""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from shardsched.model.decision import Failed, Refused
from shardsched.model.hosts.fleet import Node, PlacedInstance
from shardsched.model.hosts.plan import Plan, ProvisionalToken, Selection
from shardsched.model.quotas import QuotaShortfall
from shardsched.model.requests.request import Request


class RequeueOn(IntEnum):
    """The event that makes a refused request worth retrying. Each value also includes the events before it."""

    HOST_CHANGE = 0  # The shard's hosts or rules change.
    FREE_CAPACITY = 1  # One of the shard's hosts has enough free capacity for an instance.
    RELEASE = 2  # Something is released in any shard.
    ANY_CHANGE = 3  # Anything is claimed or released in any shard.
    BACKOFF = 4  # The backoff ends. This is for a cause that no change in the database would reveal.


class NominatedCapacity(NamedTuple):
    """Capacity on one node that is set aside for a queued request. `ticket` is that request's ticket number."""

    ticket: int
    node_id: int
    shard: str | None
    amounts: Mapping[str, int]
    preempts: bool  # True if the request has preempted instances to free this capacity.
    expires_at: float


class SchedulingUnit(msgspec.Struct, frozen=True, omit_defaults=True):
    """One queued request, or the requests of a gang, which get hosts together or not at all."""

    requests: tuple[Request, ...]
    tickets: tuple[int, ...]  # The ticket numbers of the whole gang.
    priority: int = 0
    other_shard_plans: tuple[Plan, ...] = ()  # The plans that other shards have just proposed for the gang.
    # The unit may use the capacity that is set aside for these tickets.
    usable_nominations: tuple[int, ...] = msgspec.field(default=(), name="usable_tickets")
    may_preempt: bool = False  # If the unit does not fit, the worker may look for victims.
    may_nominate: bool = False  # If the unit does not fit, the worker may look for hosts on which to nominate capacity.
    # True the first time that this shard is asked about the unit. The shard's statistics of request sizes count the
    # unit only then.
    is_new: bool = False
    # How far the unit would exceed its project's quota. Victims in the same project must first free this much quota.
    quota_shortfall: QuotaShortfall | None = None
    # True if more shards will be asked about the gang. If victims in this shard cannot free the quota, victims in those
    # shards still might.
    has_later_shards: bool = False
    # True if the unit stands for other queued requests that differ from it only in their labels. Those requests are
    # left out of the message, and wait for this unit's outcome.
    represents_others: bool = msgspec.field(default=False, name="represents_other_labels")


class ProposeRequest(msgspec.Struct, frozen=True):
    """Asks a worker for proposals. The router must claim the proposed plans within `seconds`.

    A unit's plans reduce the capacity for later units. With `check_only`, units are independent and reserve nothing.
    `with_details` asks for the scores that the history records.
    """

    units: tuple[SchedulingUnit, ...]
    seconds: float
    with_details: bool = False
    check_only: bool = False


class Proposal(msgspec.Struct, frozen=True, omit_defaults=True):
    """A worker's answer for one unit.

    Plans without a `refusal` can be claimed now. Plans with a `refusal` say where to set capacity aside until
    `victims` or other instances leave.
    """

    plans: tuple[Plan, ...] = ()
    refusal: Refused | Failed | None = None
    requeue_on: RequeueOn = RequeueOn.BACKOFF
    # The ids of the requests that found no host.
    unplaced_ids: tuple[str, ...] = ()
    # True if every unit that differs only in its ids and instance names would be refused too.
    applies_to_identical_requests: bool = msgspec.field(default=False, name="applies_to_shape")
    # These are true if asking again with `may_preempt` or `may_nominate` might help the unit.
    could_preempt: bool = False
    could_nominate: bool = False
    victims: tuple[PlacedInstance, ...] = ()
    # Nodes whose entire capacity must be set aside, because setting amounts aside is not enough. Such a node has a NUMA
    # topology, or it has enough free resources but fails a rule such as anti-affinity.
    whole_nodes: tuple[int, ...] = ()
    # The router sends these tokens back to identify the plans, because the worker's plugins must be told whether each
    # plan was placed.
    binding_tokens: tuple[str, ...] = ()
    # True if the claims must stay provisional (able to be undone) until the permit and bind plugins have run.
    must_bind: bool = False
    # True if the unit has preempted instances on a node, and that node would no longer accept the unit.
    has_stale_nomination: bool = False
    # True if every unit that differs only in its ids, instance names and labels would be refused too.
    applies_to_any_labels: bool = False

    @property
    def may_depend_on_labels(self) -> bool:
        """True if the unit got no hosts, but a unit with other labels might."""
        return not self.plans and not self.applies_to_any_labels


class ProposeResponse(msgspec.Struct, frozen=True):
    proposals: list[Proposal | None]  # A proposal for each unit, or None to postpone the unit.
    most_free: dict[str, float] = {}  # By resource class, the most that any node has free after these proposals.


class BindRequest(msgspec.Struct, frozen=True):
    """Asks a worker to run the permit and bind plugins for its proposals, and to keep `claims` from expiring.

    `claims` includes the claims in other shards. The queue confirms no claim until every shard has run its plugins, so
    the claims of a shard that finishes early could otherwise expire.
    """

    binding_tokens: list[str]
    claims: list[ProvisionalToken]


def shapes_of(requests: Sequence[Request]) -> tuple[tuple[bytes, int], ...]:
    """Return each request's shape (its JSON without the id and instance names) and its number of instances.

    The result serves as a key, which is equal for units that differ only in their ids and instance names.
    """
    return tuple((request.shape, len(request.instances)) for request in requests)


def with_short_alternates(response: ProposeResponse) -> ProposeResponse:
    """Keep only the ids and names of the alternate hosts.

    Their attributes would make up most of the message, and the router does not need them to make a claim.
    """

    def shorten_selection(selection: Selection) -> Selection:
        alternates = [Node(node.id, node.host, {}, uuid=node.uuid) for node in selection.alternates]
        return replace(selection, alternates=tuple(alternates))

    def shorten(proposal: Proposal) -> Proposal:
        plans = [replace(plan, selections=tuple(map(shorten_selection, plan.selections))) for plan in proposal.plans]
        return replace(proposal, plans=tuple(plans))

    return replace(response, proposals=[proposal and shorten(proposal) for proposal in response.proposals])
