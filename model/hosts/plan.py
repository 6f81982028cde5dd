"""The plan that the engine returns for a request. The ledger (the database) commits a plan as claims."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import msgspec

from shardsched.model.decision import Placement
from shardsched.model.hosts.fleet import Node
from shardsched.model.hosts.images import StartupEstimate
from shardsched.model.numa.assignment import Assignment, public_fields
from shardsched.model.numa.topology import PoolSizes
from shardsched.model.requests.request import Request


class Selection(msgspec.Struct, frozen=True, omit_defaults=True):
    """The node chosen for one instance."""

    node: Node
    # The most instances that the shard's filters allow on the node. None means that there is no limit.
    instance_limit: float | None = None
    alternates: tuple[Node, ...] = ()
    assignment: Assignment | None = None  # The instance's exact CPUs, memory and devices.
    # The shard's setting for how many CPUs of each host are exclusive and shared, as used to compute `assignment`.
    pool_sizes: PoolSizes | None = None
    startup: StartupEstimate | None = None
    # For an instance from Nova with NUMA or PCI needs: the node's `numa_report` and `numa.guests` when the fit was
    # checked. The commit requires both to be unchanged. The encoded name is `guest_state`, for compatibility.
    host_state: tuple[str, tuple[tuple[str, int], ...]] | None = msgspec.field(default=None, name="guest_state")

    @property
    def alternate_hosts(self) -> tuple[str, ...]:
        return tuple([node.host for node in self.alternates])


class ProvisionalToken(NamedTuple):
    """Identifies the claims of one attempt at a request while they wait for the permit and bind plugins.

    Such claims are called provisional. They expire at `deadline`, which is on the database's clock.
    """

    token: str
    instances: tuple[str, ...]
    deadline: float


# Why one instance got its host. The items are:
# - the number of hosts in the shard
# - the number of hosts that passed the filters
# - (weigher, raw value, multiplier, contribution) for each weigher
# - (host, score) for each of the next best hosts
ScoreDetails = tuple[int, int, list[tuple[str, float, float, float]], list[tuple[str, float]]]

# Only the decision history reads ScoreDetails, so a plan carries them in the history's format, which is MessagePack.
# JSON would not do, because a weigher's raw value can be infinite.
encode_score_details = msgspec.msgpack.Encoder().encode


class Plan(msgspec.Struct, frozen=True, omit_defaults=True):
    """A selection for each of a request's instances, in order. It is only a proposal until the ledger commits it.

    `spread_domains` has the domains that each hard spread rule compares, by the rule's topology key (such as `rack`).
    """

    request: Request
    selections: tuple[Selection, ...]
    scores: tuple[bytes, ...] = ()  # Each instance's encoded ScoreDetails, if the engine records them.
    provisional_token: ProvisionalToken | None = msgspec.field(default=None, name="provisional")
    spread_domains: Mapping[str, Collection[str]] = {}

    @property
    def placements(self) -> tuple[Placement, ...]:
        pairs = zip(self.request.instances, self.selections, strict=True)
        return tuple([self._placement(instance, selection) for instance, selection in pairs])

    def _placement(self, instance: str, selection: Selection) -> Placement:
        optional = public_fields(selection.assignment)
        if self.request.is_from_adapter:
            optional["nodes"] = tuple(node.uuid for node in (selection.node, *selection.alternates))
        if startup := selection.startup:
            optional |= {"needed_images": startup.needed, "startup_seconds": startup.seconds}
        return Placement(instance, selection.node.host, selection.alternate_hosts, **optional)
