"""Finds hosts whose instances can all move, at the same time, to other non-empty hosts in the same shard."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

from shardsched.constraints.registry import dependencies_of
from shardsched.engine.columns import Mask
from shardsched.engine.framework.colocation import count_fitting
from shardsched.model.request import Request
from shardsched.planning.rebalance.layout import Cause, PlannedFleet
from shardsched.planning.rebalance.mover import Mover


def unused_hosts(fleet: PlannedFleet) -> list[str]:
    """Return the hosts that will run only daemons and have no capacity reserved for a queued request."""
    reserved = _reserved_hosts(fleet)
    return sorted(host for host, instances in fleet.instances_on.items() if not instances and host not in reserved)


def vacate_hosts(
    mover: Mover, excluded: Collection[str], max_moves: float, advance: Callable[[int], None]
) -> Iterator[str]:
    """Empty and yield each host whose instances can all move, least full first. `excluded` hosts are never used."""
    fleet = mover.fleet
    reserved_hosts = _reserved_hosts(fleet)
    violating = set(fleet.find_conflicts())
    used = {host: _usage_of(fleet, host) for host in fleet.instances_on}
    sizes = {host: _capacity_of(fleet, host) for host in fleet.instances_on}
    in_use = [host for host in sorted(fleet.instances_on) if fleet.instances_on[host] and host not in excluded]
    in_use.sort(key=lambda host: max((used[host][name] / size for name, size in (+sizes[host]).items()), default=1))
    in_shard: dict[str, list[str]] = {}
    for host in reversed(in_use):
        in_shard.setdefault(fleet.shard_of[host], []).append(host)
    # Prefer the fullest hosts that together could hold every instance, so that the other hosts can still be emptied.
    preferred = {shard: _hosts_to_keep(hosts, used, sizes) for shard, hosts in in_shard.items()}
    open_hosts = {shard: fleet.shards[shard].hosts.named(hosts) for shard, hosts in in_shard.items()}
    for host in in_use:
        advance(1)
        shard = fleet.shard_of[host]
        total_moves = len(mover.moves) + len(fleet.instances_on[host])
        if host in reserved_hosts or total_moves > max_moves or not _is_movable(mover, host):
            continue
        if not all(_has_room(fleet, name, open_hosts[shard]) for name in fleet.instances_on[host]):
            continue
        other_hosts = {other for other in in_shard[shard] if other != host and fleet.instances_on[other]}
        choices = [preferred[shard] & other_hosts, other_hosts]
        # This host can be emptied only if enough other hosts remain to hold all of the shard's instances.
        if len(preferred[shard]) <= len(other_hosts) and _try_to_empty(mover, host, choices, violating):
            yield host


def _try_to_empty(mover: Mover, host: str, choices: Sequence[set[str]], violating: set[str]) -> bool:
    """Move all of the host's instances or none. `choices` are the sets of allowed destinations, best first."""
    fleet, moves_before = mover.fleet, len(mover.moves)
    shard = fleet.shard_of[host]
    cause = Cause("pack", f"is on {host}, which can be emptied")
    all_hosts = {node.host for node in fleet.shards[shard].hosts.nodes}
    leaving = [fleet.instances[name] for name in sorted(fleet.instances_on[host])]
    for placed in sorted(leaving, key=lambda placed: -sum(placed.request.resources.values())):
        group = placed.request.group
        peer_hosts = fleet.hosts_of_group(placed) if group and group.policy == "soft-anti-affinity" else set()
        exclusions = dict.fromkeys(frozenset(all_hosts - (hosts - peer_hosts)) for hosts in choices)
        has_moved = any(mover.start_move(placed.instance, cause, avoid) is None for avoid in exclusions)
        if not has_moved or fleet.shard_of[fleet.host_of(placed.instance)] != shard:
            mover.undo_after(moves_before)
            return False
    projects = {placed.request.project for placed in leaving if dependencies_of(placed.request).has_any}
    if projects and not violating.issuperset(fleet.find_conflicts(projects)):
        mover.undo_after(moves_before)
    return len(mover.moves) > moves_before


def _is_movable(mover: Mover, host: str) -> bool:
    fleet = mover.fleet
    instances = [fleet.instances[name] for name in fleet.instances_on[host]]
    return (
        len(fleet.nodes_of[host]) == 1
        and all(placed.is_final and not fleet.asked_for_host(placed) for placed in instances)
        and not any(_prefers_apart(placed.request) for placed in instances)
        and not mover.disruptions_allowed.broken_by(placed.request for placed in instances)
    )


def _prefers_apart(request: Request) -> bool:
    return any(rule.soft for rule in request.spread) or any(rule.weight for rule in request.anti_affinity)


def _has_room(fleet: PlannedFleet, instance: str, candidate_hosts: Mask) -> bool:
    """Return whether another host had room for the instance before any move. If not, a trial move would fail."""
    placed = fleet.instances[instance]
    node = fleet.nodes[placed.node_id]
    hosts = fleet.shards[fleet.shard_of[node.host]].hosts
    fits = candidate_hosts & (count_fitting(hosts, hosts.free, placed.request.resources) >= 1)
    fits[hosts.row_of(node)] = False
    return bool(fits.any())


def _hosts_to_keep(hosts: Sequence[str], used: dict[str, Counter[str]], sizes: dict[str, Counter[str]]) -> set[str]:
    """Return the first hosts whose total capacity covers the total usage of all the hosts."""
    uncovered_usage = sum((used[host] for host in hosts), Counter[str]())
    kept_hosts = set()
    for host in hosts:
        if uncovered_usage.keys() & sizes[host].keys():
            kept_hosts.add(host)
            uncovered_usage -= sizes[host]
    return kept_hosts


def _usage_of(fleet: PlannedFleet, host: str) -> Counter[str]:
    return sum((Counter(fleet.instances[name].request.resources) for name in fleet.instances_on[host]), Counter[str]())


def _capacity_of(fleet: PlannedFleet, host: str) -> Counter[str]:
    nodes = (Counter({name: res.capacity for name, res in node.resources.items()}) for node in fleet.nodes_of[host])
    return sum(nodes, Counter[str]())


def _reserved_hosts(fleet: PlannedFleet) -> set[str]:
    """Return the hosts that have a nomination, which is capacity reserved for a queued request."""
    tables = (state.hosts for state in fleet.shards.values())
    return {hosts.nodes[row].host for hosts in tables for row in hosts.has_nominations.nonzero()[0].tolist()}
