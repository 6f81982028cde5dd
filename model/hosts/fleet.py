"""Data exchanged by the ledger (the database) and the engine that chooses hosts: a shard's state, and claim plans."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, Final, NamedTuple

import msgspec

from shardsched.model.decision import Placement
from shardsched.model.hosts.images import KnownImage, NodeImages, StartupEstimate
from shardsched.model.hosts.inventory import Aggregate, DaemonSet
from shardsched.model.numa.assignment import NO_NUMA_USAGE, Assignment, NumaUsage, public_fields, summed
from shardsched.model.numa.topology import PoolSizes, Topology
from shardsched.model.providers import Provider, ProviderAmounts
from shardsched.model.requests.request import Group, Request
from shardsched.model.resources import Resource

Metadata = Mapping[str, frozenset[str]]

# Keys in the `attributes` of a node mirrored from Nova: its provider's aggregate uuids, and its cell's disabled flag.
MEMBER_OF: Final = "member_of"
CELL_DISABLED: Final = "cell_disabled"


def hypervisor_of(hypervisor_type: object, version: object) -> str:
    """Return the value by which a node rule on the field `hypervisor` names one version of a hypervisor."""
    return f"{hypervisor_type} {version}"


class Node(msgspec.Struct, frozen=True):
    """A compute node's attributes, without its usage. Most hosts have one node."""

    id: int  # Never reused.
    host: str  # Never changes. Groups and aggregates apply to the host, not to the node.
    resources: Mapping[str, Resource]
    version: int = 0  # Changes whenever an attribute does.
    name: str = ""
    uuid: str = ""
    cell: str = ""
    enabled: bool = True
    traits: frozenset[str] = frozenset()
    labels: Mapping[str, str] = {}
    attributes: Mapping[str, Any] = {}
    aggregates: tuple[str, ...] = ()
    metadata: Metadata = {}  # For each key, the values from all of the host's aggregates.
    taints: tuple[str, ...] = ()  # Includes the taints that the host's conditions cause.
    topology: Topology | None = None
    architecture: str = ""
    bandwidth_mbps: float = 0.0
    is_isolated: bool = False  # See `model.isolation`.
    children: tuple[Provider, ...] = ()  # The nested providers of a node that is mirrored from Nova.
    child_uuids: tuple[str, ...] = ()


class NodeUsage(msgspec.Struct, omit_defaults=True):
    """The resources that are in use on a node. This is stored as JSON, so the encoded field names must not change."""

    used: dict[str, int] = {}
    instances: int = 0
    # Usage above capacity that the scheduler did not cause, because the node shrank or instances were adopted.
    accepted_excess: dict[str, int] = msgspec.field(default={}, name="excused")
    # Values that a mirrored node reports and that change with its usage, such as `free_ram_mb`.
    gauges: dict[str, float] = {}
    # Capacity that is set aside for queued requests. It is not part of `used`, and the sum may exceed capacity.
    nominated: dict[str, int] = msgspec.field(default={}, name="held")
    # The sum of the claims' exact CPUs, pages and devices.
    numa: NumaUsage = msgspec.field(default=NO_NUMA_USAGE, name="taken")
    # True if `numa` does not fit the node's topology, for a reason that the scheduler did not cause.
    numa_excess_accepted: bool = msgspec.field(default=False, name="outgrown")
    # A mirrored node's last report of its NUMA cells and PCI pools, as JSON.
    numa_report: str = msgspec.field(default="", name="report")
    # The amounts that claims take from the node's children, and that its holds take from sharing providers.
    on_children: ProviderAmounts = ()
    on_sharing: ProviderAmounts = ()

    def used_or_nominated(self, resource_class: str) -> int:
        return self.used.get(resource_class, 0) + self.nominated.get(resource_class, 0)

    def nominate(self, amounts: Mapping[str, int], count: int = 1) -> None:
        before = self.nominated
        totals = {name: before.get(name, 0) + amounts.get(name, 0) * count for name in (*before, *amounts)}
        self.nominated = {name: total for name, total in totals.items() if total}

    def add(self, resources: Mapping[str, int], count: int = 1) -> None:
        self.instances += count
        self._add_used(resources.items(), count)

    def _add_used(self, amounts: Iterable[tuple[str, int]], count: int) -> None:
        for name, amount in amounts:
            if total := self.used.get(name, 0) + amount * count:
                self.used[name] = total
            else:
                self.used.pop(name, None)

    def assign(self, assignment: Assignment | None, count: int = 1) -> None:
        """Add a claim's exact CPUs, pages, devices and provider amounts, which `add` does not count."""
        if assignment:
            total_numa = self.numa.plus(assignment, count)
            # The stored JSON omits a field only if it is the default object itself.
            self.numa = NO_NUMA_USAGE if total_numa == NO_NUMA_USAGE else total_numa
            self._add_used(assignment.on_root, count)
            self.on_children = summed(self.on_children, assignment.on_children, count)
            self.on_sharing = summed(self.on_sharing, assignment.on_sharing, count)

    def excess(self, totals: Mapping[str, Resource]) -> dict[str, int]:
        """Return the usage of each resource class that is over capacity."""
        return {name: used for name, used in self.used.items() if name not in totals or used > totals[name].capacity}


class ShardDelta(msgspec.Struct, frozen=True):
    """The changes to a shard since the last refresh. A field that is None is unchanged."""

    nodes: tuple[Node, ...] = ()  # Each of these nodes also has an entry in `usage`.
    usage: Mapping[int, NodeUsage] = {}
    removed: tuple[int, ...] = ()
    aggregates: tuple[Aggregate, ...] | None = None  # The aggregates that define the shard, without their hosts.
    images: tuple[KnownImage, ...] | None = None  # All known images.
    node_images: Mapping[int, NodeImages] = {}  # The images of each node whose images may have changed.
    daemon_sets: tuple[DaemonSet, ...] | None = None


class GroupMembers(msgspec.Struct):
    """The hosts of a group's members in all shards."""

    by_host: dict[str, int] = {}
    shard_of: dict[str, str] = {}  # The shard of each host. Filled only for a group with hard or soft affinity.
    rule: str | None = None  # The policy under which the members were placed.
    is_moving: bool = False  # True if a member has a move that is neither confirmed nor reverted.

    @property
    def is_split_by_move(self) -> bool:
        """True while a move splits the group across hosts. The final host is unknown, so affinity admits no member."""
        return self.is_moving and len(self.by_host) > 1

    def add(self, group: Group, host: str, count: int = 1) -> None:
        if total := self.by_host.get(host, 0) + count:
            self.by_host[host] = total
        else:
            del self.by_host[host]
        self.rule = (self.rule or group.rule) if self.by_host else None

    def policy_conflict(self, group: Group) -> str | None:
        if self.rule in (None, group.rule):
            return None
        return f"the group {group.name!r} has members under {self.rule}, but the request says {group.rule}"


class PlacedInstance(NamedTuple):
    """An instance's claim on one node. A moving instance has two claims, on its source and target nodes."""

    instance: str
    request: Request
    node_id: int
    host: str
    shard: str
    request_id: str = ""
    assignment: Assignment | None = None
    group_key: str | None = None
    # A value of `ClaimState`.
    state: str = "placed"
    # False while the claim is leased, is provisional, is the target of a move, or awaits an adapter's confirmation.
    is_final: bool = True
    # True if the instance was adopted, forced or mirrored, so that the scheduler did not check its constraints.
    rules_skipped: bool = False
    # True if the host's attributes are still those that the scheduler checked.
    is_node_unchanged: bool = True
    # The capacity that the claim takes, or None if another claim accounts for the instance.
    charge: Mapping[str, int] | None = None
    # For the target of a move, the amounts that the move adds to the instance's size.
    growth: Mapping[str, int] | None = None
    # The node that the instance occupies until its move ends. Only `read_after_moves` sets it.
    source_node_id: int | None = None


class Selection(msgspec.Struct, frozen=True):
    """The node chosen for one instance."""

    node: Node
    instance_limit: float  # The most instances that the shard's filters allow on the node.
    alternates: tuple[Node, ...] = ()
    assignment: Assignment | None = None  # The instance's exact CPUs, memory and devices.
    pool_sizes: PoolSizes | None = None  # The shard's pool sizes, under which `assignment` was chosen.
    startup: StartupEstimate | None = None
    # For a Nova guest, the node's NUMA report and pending guests, against which the fit was checked.
    guest_state: tuple[str, tuple[tuple[str, int], ...]] | None = None


class ProvisionalToken(NamedTuple):
    """Identifies the provisional claims of one attempt at a request. `deadline` is on the database's clock."""

    token: str
    instances: tuple[str, ...]
    deadline: float


# The number of hosts in the shard, the number that passed, the fields of each Share, and the fields of each RunnerUp.
ScoreDetails = tuple[int, int, list[tuple[str, float, float, float]], list[tuple[str, float]]]


class Plan(msgspec.Struct, frozen=True):
    """A selection for each of a request's instances, in order. It is only a proposal until the ledger commits it.

    `spread_domains` has, for each topology key of a hard spread rule, the domains that the rule compares.
    """

    request: Request
    selections: tuple[Selection, ...]
    scores: tuple[ScoreDetails, ...] = ()
    provisional_token: ProvisionalToken | None = msgspec.field(default=None, name="provisional")
    spread_domains: Mapping[str, Collection[str]] = {}

    @property
    def placements(self) -> tuple[Placement, ...]:
        is_from_adapter = self.request.is_from_adapter
        return tuple(
            Placement(
                instance,
                selection.node.host,
                tuple(node.host for node in selection.alternates),
                nodes=tuple(node.uuid for node in (selection.node, *selection.alternates)) if is_from_adapter else (),
                **public_fields(selection.assignment),
                needed_images=selection.startup.needed if selection.startup else None,
                startup_seconds=selection.startup.seconds if selection.startup else None,
            )
            for instance, selection in zip(self.request.instances, self.selections, strict=True)
        )
