"""What passes between the ledger and the engine: the state of a shard one way, and plans the other."""

from collections.abc import Collection, Mapping
from typing import Any, Final, NamedTuple

import msgspec

from shardsched.model.decision import Placement
from shardsched.model.history import ScoreDetails
from shardsched.model.images import KnownImage, NodeImages, StartupEstimate
from shardsched.model.inventory import Aggregate, DaemonSet, Resource
from shardsched.model.numa.assignment import NO_NUMA_USAGE, Assignment, NumaUsage, public_fields
from shardsched.model.numa.topology import PoolSizes, Topology
from shardsched.model.request import Group, Request

Metadata = Mapping[str, frozenset[str]]

# Two of a mirrored node's `attributes`: the uuids of its provider's aggregates, and whether its cell is disabled.
MEMBER_OF: Final = "member_of"
CELL_DISABLED: Final = "cell_disabled"


class Node(msgspec.Struct, frozen=True):
    """What is known of a node, apart from its use. Most hosts are one node; group rules and aggregates go by host.

    `metadata` has, for each key, the values that the host's aggregates give it. `version` changes with any fact.
    An `id` is never reused, and its `host` never changes. `taints` include those that its conditions stand for.
    """

    id: int
    host: str
    resources: Mapping[str, Resource]
    version: int = 0
    name: str = ""
    uuid: str = ""
    cell: str = ""
    enabled: bool = True
    traits: frozenset[str] = frozenset()
    labels: Mapping[str, str] = {}
    attributes: Mapping[str, Any] = {}
    aggregates: tuple[str, ...] = ()
    metadata: Metadata = {}
    taints: tuple[str, ...] = ()
    topology: Topology | None = None
    architecture: str = ""
    bandwidth_mbps: float = 0.0


class NodeUsage(msgspec.Struct, omit_defaults=True):
    """What a node holds.

    `excused` is the use above capacity that is not the scheduler's doing: the node shrank, or instances were adopted.
    `gauges` are the figures that a mirrored node reports and that change with its use, such as `free_ram_mb`.
    `held` is the room that is kept for queued requests. It is not in `used`, and the two may exceed capacity.
    `taken` is the sum of its claims' assignments, and `outgrown` is to that what `excused` is to `used`.
    `report` is what a mirrored node last said of its NUMA cells and PCI pools, as text.
    """

    used: dict[str, int] = {}
    instances: int = 0
    excused: dict[str, int] = {}
    gauges: dict[str, float] = {}
    held: dict[str, int] = {}
    taken: NumaUsage = NO_NUMA_USAGE
    outgrown: bool = False
    report: str = ""

    def unavailable(self, resource_class: str) -> int:
        """What no other request can have."""
        return self.used.get(resource_class, 0) + self.held.get(resource_class, 0)

    def hold(self, amounts: Mapping[str, int], count: int = 1) -> None:
        totals = {name: self.held.get(name, 0) + amounts.get(name, 0) * count for name in (*self.held, *amounts)}
        self.held = {name: total for name, total in totals.items() if total}

    def add(self, resources: Mapping[str, int], count: int = 1) -> None:
        self.instances += count
        for name, amount in resources.items():
            if total := self.used.get(name, 0) + amount * count:
                self.used[name] = total
            else:
                self.used.pop(name, None)

    def assign(self, assignment: Assignment | None, count: int = 1) -> None:
        """Count a claim's exact CPUs, pages and devices, which `add` does not."""
        if assignment:
            taken = self.taken.plus(assignment, count)
            # Only the very default is left out of the stored text.
            self.taken = NO_NUMA_USAGE if taken == NO_NUMA_USAGE else taken

    def excess(self, stock: Mapping[str, Resource]) -> dict[str, int]:
        """The use of each class that is above its capacity."""
        return {name: used for name, used in self.used.items() if name not in stock or used > stock[name].capacity}


class ShardDelta(msgspec.Struct, frozen=True):
    """How a shard has changed. Each of `nodes` has its use in `usage`.

    `aggregates` are those that define the shard, without their hosts, or None if they are as they were.
    So it is with `daemon_sets`, and with `images`, which are all the known ones. `held` has the images of each node
    where they may differ.
    """

    nodes: tuple[Node, ...] = ()
    usage: Mapping[int, NodeUsage] = {}
    removed: tuple[int, ...] = ()
    aggregates: tuple[Aggregate, ...] | None = None
    images: tuple[KnownImage, ...] | None = None
    held: Mapping[int, NodeImages] = {}
    daemon_sets: tuple[DaemonSet, ...] | None = None


class GroupMembers(msgspec.Struct):
    """Where a group's instances are, in every shard, and the rule that they were placed under.

    `shard_of` has their hosts' shards, if the request's group draws together.
    `is_moving` says that one of them has a move that is neither confirmed nor reverted.
    """

    by_host: dict[str, int] = {}
    shard_of: dict[str, str] = {}
    rule: str | None = None
    is_moving: bool = False

    @property
    def is_in_transit(self) -> bool:
        """An affinity group then takes no member, since either end of the move may turn out to be the wrong host."""
        return self.is_moving and len(self.by_host) > 1

    def admit(self, group: Group, host: str) -> bool:
        """Whether the group's hard rules allow one more member on the host."""
        here = self.by_host.get(host, 0)
        if group.binds_host and self.by_host and (not here or self.is_in_transit):
            return False
        return group.host_limit is None or here < group.host_limit

    def admit_request(self, request: Request, host: str) -> bool:
        """The same for an instance of the request, whose terms may waive the rules."""
        group, terms = request.group, request.terms
        if group is None:
            return True
        if terms and (terms.forced or host in (terms.group_hosts if group.binds_host else terms.own_hosts)):
            return True
        return self.admit(group, host)

    def add(self, group: Group, host: str, count: int = 1) -> None:
        if total := self.by_host.get(host, 0) + count:
            self.by_host[host] = total
        else:
            del self.by_host[host]
        self.rule = (self.rule or group.rule) if self.by_host else None

    def disagreement(self, group: Group) -> str | None:
        """Why a request may not join under the rule that it states, if it may not."""
        if self.rule in (None, group.rule):
            return None
        return f"the group {group.name!r} has members under {self.rule}, but the request says {group.rule}"


class PlacedInstance(NamedTuple):
    """An instance on one node, as one claim records it. An instance that is moving has one for each end."""

    instance: str
    request: Request
    node_id: int
    host: str
    shard: str
    request_id: str = ""
    assignment: Assignment | None = None
    group_key: str | None = None
    # A value of `db.lifecycle.ClaimState`.
    state: str = "placed"
    # False while the claim is a hold, is leased, is provisional or is the target of a move.
    is_final: bool = True
    # True if the instance was adopted, forced or mirrored, so that the scheduler did not check its constraints.
    is_excused: bool = False
    # True if the host's attributes are still those that the scheduler checked.
    is_node_unchanged: bool = True
    # The capacity that the claim takes, or None if another claim accounts for the instance.
    charge: Mapping[str, int] | None = None
    # For the target of a move, the amounts that the move adds to the instance's size.
    growth: Mapping[str, int] | None = None
    # The node that the instance occupies until its move ends. Only `read_after_moves` sets it.
    source_node_id: int | None = None


class Selection(msgspec.Struct, frozen=True):
    """A node for one instance, and the most instances that the shard's filters let it hold.

    `assignment` is its exact share of the node, chosen under the shard's `pool_sizes`. For a guest,
    `foreseen` is the node's report and the guests in flight that it was judged on.
    """

    node: Node
    instance_limit: float
    alternates: tuple[Node, ...] = ()
    assignment: Assignment | None = None
    pool_sizes: PoolSizes | None = None
    start: StartupEstimate | None = None
    foreseen: tuple[str, tuple[tuple[str, int], ...]] | None = None


class ProvisionalToken(NamedTuple):
    """One try of a request whose claims are provisional. `deadline` is on the database's clock."""

    token: str
    instances: tuple[str, ...]
    deadline: float


class Plan(msgspec.Struct, frozen=True):
    """A pick for each of a request's instances, in order. It is a proposal until the ledger accepts it.

    `compared` has, by label, the domains that the request's hard spread evens out.
    """

    request: Request
    picks: tuple[Selection, ...]
    grounds: tuple[ScoreDetails, ...] = ()
    holder: ProvisionalToken | None = None
    compared: Mapping[str, Collection[str]] = {}

    @property
    def placements(self) -> tuple[Placement, ...]:
        return tuple(
            Placement(
                instance,
                pick.node.host,
                tuple(node.host for node in pick.alternates),
                nodes=tuple(node.uuid for node in (pick.node, *pick.alternates)) if self.request.terms else (),
                **public_fields(pick.assignment),
                needed_images=pick.start.needed if pick.start else None,
                startup_seconds=pick.start.seconds if pick.start else None,
            )
            for instance, pick in zip(self.request.instances, self.picks, strict=True)
        )
