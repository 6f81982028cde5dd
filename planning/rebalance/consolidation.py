"""Finds hosts whose instances can all move, at the same time, to other non-empty hosts in the same shard."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

from shardsched.engine.columns import Mask
from shardsched.model.hosts.fleet import PlacedInstance
from shardsched.model.providers import total_capacity
from shardsched.model.requests.request import Request
from shardsched.planning.rebalance.destinations import DestinationFinder
from shardsched.planning.rebalance.mover import Mover
from shardsched.planning.rebalance.planned_fleet import MoveCause, PlannedFleet


def unused_hosts(fleet: PlannedFleet) -> list[str]:
    """Return the hosts that are empty after the planned moves, ignoring the instances of daemon sets.

    A host with capacity reserved for a queued request is not returned.
    """
    reserved = _reserved_hosts(fleet)
    return sorted(host for host, instances in fleet.instances_on.items() if not instances and host not in reserved)


def vacate_hosts(
    mover: Mover,
    excluded: Collection[str],
    max_moves: float,
    report_progress: Callable[[int], None],
    must_stay: Collection[str] = (),
) -> Iterator[str]:
    """Plan moves to empty one host after another, starting with the least full. Yield each emptied host's name.

    No instance moves to or from an `excluded` host. `must_stay` names the instances that may not move.
    """
    fleet, finder = mover.fleet, DestinationFinder(mover)
    reserved_hosts = _reserved_hosts(fleet)
    capacity = {host: _capacity_of(fleet, host) for host in fleet.instances_on}
    used = {host: _usage_of(fleet, host, capacity[host]) for host in fleet.instances_on}
    in_use = [host for host in sorted(fleet.instances_on) if fleet.instances_on[host] and host not in excluded]
    in_use.sort(key=lambda host: _fullness(used[host], capacity[host]))
    hosts_by_shard: dict[str, list[str]] = {}
    for host in reversed(in_use):
        hosts_by_shard.setdefault(fleet.shard_of[host], []).append(host)
    # Take the fullest hosts until together they could hold every instance. These hosts are the preferred destinations,
    # so that the other hosts can still be emptied.
    kept = {shard: _hosts_to_keep(hosts, used, capacity) for shard, hosts in hosts_by_shard.items()}
    preferred = {shard: fleet.shards[shard].hosts.named(hosts) for shard, hosts in kept.items()}
    destinations = {shard: fleet.shards[shard].hosts.named(hosts) for shard, hosts in hosts_by_shard.items()}
    # A host can be emptied only if enough other hosts remain to hold all of the shard's instances.
    spare_count = {shard: len(hosts) - len(kept[shard]) for shard, hosts in hosts_by_shard.items()}
    for host in in_use:
        report_progress(1)
        shard, instances = fleet.shard_of[host], fleet.instances_on[host]
        if not spare_count[shard] or len(mover.moves) + len(instances) > max_moves:
            continue
        if host in reserved_hosts or any(name in must_stay for name in instances) or not _is_movable(mover, host):
            continue
        others = destinations[shard] & ~fleet.shards[shard].hosts.named([host])
        if _try_to_empty(mover, finder, host, [preferred[shard] & others, others]):
            destinations[shard] = others
            spare_count[shard] -= 1
            yield host


def _try_to_empty(mover: Mover, finder: DestinationFinder, host: str, destination_masks: Sequence[Mask]) -> bool:
    """Move all of the host's instances or none. `destination_masks` are the sets of nodes to try, best first."""
    fleet, moves_before = mover.fleet, len(mover.moves)
    on_host = (fleet.instances[name] for name in sorted(fleet.instances_on[host]))
    leaving = sorted(on_host, key=lambda placed: -sum(placed.request.resources.values()))
    # Give up early if an instance has no destination. An instance with affinity rules is not checked, because it must
    # be near other instances, and it may get a destination once they have moved.
    if not all(it.request.affinity or (finder.allowed(it.instance) & destination_masks[-1]).any() for it in leaving):
        return False
    dependents = fleet.dependents_of(fleet.instances_on[host])
    conflicts_before = fleet.find_conflicts(dependents)
    have_all_moved = all(_move_within_shard(mover, finder, placed, destination_masks) for placed in leaving)
    if not (have_all_moved and fleet.find_conflicts(dependents).keys() <= conflicts_before.keys()):
        mover.undo_after(moves_before)
    return len(mover.moves) > moves_before


def _move_within_shard(
    mover: Mover, finder: DestinationFinder, placed: PlacedInstance, destination_masks: Sequence[Mask]
) -> bool:
    fleet, group = mover.fleet, placed.request.group
    hosts, allowed = fleet.shards[placed.shard].hosts, finder.allowed(placed.instance)
    if group and group.policy == "soft-anti-affinity":
        allowed &= ~hosts.named(fleet.hosts_of_group(placed))
    cause = MoveCause("pack", f"is on {placed.host}, which can be emptied")
    for nodes in (allowed & mask for mask in destination_masks):
        if nodes.any():
            avoid = {node.host for node in hosts.nodes} - {hosts.nodes[row].host for row in nodes.nonzero()[0].tolist()}
            failure_reason = mover.start_move(placed.instance, cause, avoid)
            if failure_reason is None:
                return fleet.instances[placed.instance].shard == placed.shard
    return False


def _is_movable(mover: Mover, host: str) -> bool:
    fleet = mover.fleet
    instances = [fleet.instances[name] for name in fleet.instances_on[host]]
    return (
        len(fleet.nodes_of[host]) == 1
        and all(placed.is_confirmed and not fleet.is_on_requested_host(placed) for placed in instances)
        and not any(_has_soft_spread_or_anti_affinity(placed.request) for placed in instances)
        and not mover.disruptions_allowed.broken_by(placed.request for placed in instances)
    )


def _has_soft_spread_or_anti_affinity(request: Request) -> bool:
    return any(rule.soft for rule in request.spread) or any(rule.weight for rule in request.anti_affinity)


def _fullness(used: Counter[str], capacity: Counter[str]) -> float:
    return max((used[name] / total for name, total in capacity.items() if total > 0), default=1)


def _hosts_to_keep(hosts: Sequence[str], used: dict[str, Counter[str]], capacity: dict[str, Counter[str]]) -> set[str]:
    """Return the first hosts whose total capacity covers the total usage of all the hosts."""
    uncovered_usage = sum((used[host] for host in hosts), Counter[str]())
    kept_hosts = set()
    for host in hosts:
        if uncovered_usage.keys() & capacity[host].keys():
            kept_hosts.add(host)
            uncovered_usage -= capacity[host]
    return kept_hosts


def _usage_of(fleet: PlannedFleet, host: str, own_classes: Collection[str]) -> Counter[str]:
    """Return the usage of the host and its child providers. `own_classes` are the resource classes that they have.

    Any other class in a request's `provider_resources` comes from a sharing provider, and is left out.
    """
    used = Counter[str]()
    for instance in fleet.instances_on[host]:
        request = fleet.instances[instance].request
        used.update(request.resources)
        used.update({name: it for name, it in request.overrides.provider_resources.items() if name in own_classes})
    return used


def _capacity_of(fleet: PlannedFleet, host: str) -> Counter[str]:
    capacity = Counter[str]()
    for node in fleet.nodes_of[host]:
        capacity.update({name: resource.capacity for name, resource in node.resources.items()})
        capacity.update(total_capacity(node.children))
    return +capacity


def _reserved_hosts(fleet: PlannedFleet) -> set[str]:
    """Return the hosts that have a nomination, which is capacity reserved for a queued request."""
    tables = (state.hosts for state in fleet.shards.values())
    return {hosts.nodes[row].host for hosts in tables for row in hosts.has_nominations.nonzero()[0].tolist()}
