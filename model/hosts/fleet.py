"""Nodes, their usage and their instances, as the ledger (the database) gives them to the engine (which chooses hosts).

A claim is one instance's allocation on one node. A "mirrored" node is a copy of one of Nova's compute nodes.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Final, NamedTuple

import msgspec

from shardsched.model.hosts.images import KnownImage, NodeImages
from shardsched.model.hosts.inventory import Aggregate, DaemonSet
from shardsched.model.numa.assignment import NO_NUMA_USAGE, Assignment, NumaUsage, summed
from shardsched.model.numa.topology import Topology
from shardsched.model.providers import Provider, ProviderAmounts
from shardsched.model.requests.request import Group, Request
from shardsched.model.resources import Resource

# A host's aggregate metadata. Each key has the values from all of the host's aggregates.
Metadata = Mapping[str, frozenset[str]]

# Keys in the `attributes` of a node mirrored from Nova: its provider's aggregate uuids, and its cell's disabled flag.
MEMBER_OF: Final = "member_of"
CELL_DISABLED: Final = "cell_disabled"


def hypervisor_of(hypervisor_type: object, version: object) -> str:
    """Join a hypervisor's type and version into the value that a `NodeRule` on the field `hypervisor` compares."""
    return f"{hypervisor_type} {version}"


class Node(msgspec.Struct, frozen=True, omit_defaults=True):
    """A compute node's attributes, without its usage. Most hosts have one node."""

    id: int  # Never reused.
    host: str  # Never changes. Server groups and aggregates apply to the host, not to the node.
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
    metadata: Metadata = {}
    taints: tuple[str, ...] = ()  # Includes the taints that the host's conditions cause.
    topology: Topology | None = None
    architecture: str = ""
    bandwidth_mbps: float = 0.0
    is_isolated: bool = False  # True if the node takes only the requests that are routed to its shard.
    children: tuple[Provider, ...] = ()  # The nested providers of a node that is mirrored from Nova.
    child_uuids: tuple[str, ...] = ()


class NodeUsage(msgspec.Struct, omit_defaults=True):
    """The resources that are in use on a node. This is stored as JSON, so the encoded field names must not change."""

    used: dict[str, int] = {}
    instances: int = 0
    # A resource class may be over capacity because the node shrank, or because instances were adopted (recorded when
    # they were already running). This maps each such class to the total usage that is accepted, not just the excess.
    accepted_excess: dict[str, int] = msgspec.field(default={}, name="excused")
    # Values that a mirrored node reports and that change with its usage, such as `free_ram_mb`.
    gauges: dict[str, float] = {}
    # Capacity that is set aside for queued requests. It is not part of `used`. The two together may exceed capacity.
    nominated: dict[str, int] = msgspec.field(default={}, name="held")
    # The sum of the claims' exact CPUs, pages and devices.
    numa: NumaUsage = msgspec.field(default=NO_NUMA_USAGE, name="taken")
    # True if `numa` exceeds the node's topology because the host was updated or instances were adopted.
    numa_excess_accepted: bool = msgspec.field(default=False, name="outgrown")
    # A mirrored node's last report of its NUMA cells and PCI pools, as JSON.
    numa_report: str = msgspec.field(default="", name="report")
    # The amounts that the node's claims take from its child providers.
    on_children: ProviderAmounts = ()
    # The amounts that the node's temporary claims ("holds") take from sharing providers. Such a claim lasts until
    # Placement has the allocation.
    on_sharing: ProviderAmounts = ()

    def used_or_nominated(self, resource_class: str) -> int:
        return self.used.get(resource_class, 0) + self.nominated.get(resource_class, 0)

    def nominate(self, amounts: Mapping[str, int], count: int = 1) -> None:
        """Set these amounts aside `count` times for queued requests. A negative count frees them."""
        before = self.nominated
        totals = {name: before.get(name, 0) + amounts.get(name, 0) * count for name in (*before, *amounts)}
        self.nominated = {name: total for name, total in totals.items() if total}

    def add(self, resources: Mapping[str, int], count: int = 1) -> None:
        """Count `count` instances that each use `resources`. A negative count removes them."""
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
            # Use the default object itself, so that the stored JSON omits the field. An equal copy would be written.
            self.numa = NO_NUMA_USAGE if total_numa == NO_NUMA_USAGE else total_numa
            self._add_used(assignment.on_root, count)
            self.on_children = summed(self.on_children, assignment.on_children, count)
            self.on_sharing = summed(self.on_sharing, assignment.on_sharing, count)

    def used_in_overfull_classes(self, inventory: Mapping[str, Resource]) -> dict[str, int]:
        """Return the total used amount of each resource class that is over capacity."""
        return {
            name: used for name, used in self.used.items() if name not in inventory or used > inventory[name].capacity
        }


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
    """The hosts of a server group's members in all shards."""

    by_host: dict[str, int] = {}  # The number of members on each host.
    shard_of: dict[str, str] = {}  # The shard of each host. Filled only for a group with hard or soft affinity.
    rule: str | None = None  # The policy under which the members were placed.
    is_moving: bool = False  # True if a member has a move that is neither confirmed nor reverted.

    @property
    def is_split_by_move(self) -> bool:
        """True while a move splits the group across hosts. Affinity then refuses new members until the move ends."""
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
    # A value of `ClaimState` in db/claim_states.py.
    state: str = "placed"
    # False while the claim can still be undone: it has a lease, waits for the permit and bind plugins, is the target of
    # a move, or waits for an adapter's confirmation.
    is_confirmed: bool = True
    # True if the instance was adopted, forced or mirrored, so that the scheduler did not check its constraints.
    rules_skipped: bool = False
    # True if the host's attributes are still those that the scheduler checked.
    is_node_unchanged: bool = True
    # The amounts that the claim adds to the node's usage, or None if another claim already counts the instance.
    charge: Mapping[str, int] | None = None
    # Set only on the target claim of a move: how much the instance grows, if the move also resizes it.
    growth: Mapping[str, int] | None = None
    # The node that a moving instance occupies until its move ends. Only the query `read_after_moves` sets it.
    source_node_id: int | None = None
    # False if the instance was adopted or mirrored, so that the scheduler did not choose its host.
    was_scheduled: bool = True

    @property
    def takes_capacity(self) -> bool:
        return self.charge is not None

    @property
    def is_move_target(self) -> bool:
        return self.growth is not None
