"""Finding hosts that can be emptied, all at once, into the other hosts of their shards that are in use."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

from shardsched.constraints.registry import dependencies_of
from shardsched.engine.framework.colocation import count_fitting
from shardsched.engine.table.columns import Mask
from shardsched.model.request import Request
from shardsched.planning.rebalance.layout import Cause, PlannedFleet
from shardsched.planning.rebalance.mover import Mover


def unused_hosts(layout: PlannedFleet) -> list[str]:
    """Those that will hold nothing but daemons, and keep no room for a queued request."""
    holding = _holding(layout)
    return sorted(host for host, instances in layout.instances_on.items() if not instances and host not in holding)


def empty_hosts(
    mover: Mover, closed: Collection[str], most_moves: float, tried: Callable[[int], None]
) -> Iterator[str]:
    """Each host, the emptiest first, once the mover has moved all its instances. None go to the `closed` ones."""
    layout, holding = mover.layout, _holding(mover.layout)
    at_odds = set(layout.in_conflict())
    used = {host: _use_of(layout, host) for host in layout.instances_on}
    sizes = {host: _size_of(layout, host) for host in layout.instances_on}
    in_use = [host for host in sorted(layout.instances_on) if layout.instances_on[host] and host not in closed]
    in_use.sort(key=lambda host: max((used[host][name] / size for name, size in (+sizes[host]).items()), default=1))
    in_shard: dict[str, list[str]] = {}
    for host in reversed(in_use):
        in_shard.setdefault(layout.shard_of[host], []).append(host)
    # The fullest hosts that could hold it all. What goes elsewhere first would keep that host from being emptied.
    keepers = {shard: _enough(hosts, used, sizes) for shard, hosts in in_shard.items()}
    open_hosts = {shard: layout.shards[shard].hosts.named(hosts) for shard, hosts in in_shard.items()}
    for host in in_use:
        tried(1)
        shard = layout.shard_of[host]
        if host in holding or len(mover) + len(layout.instances_on[host]) > most_moves or not _is_movable(mover, host):
            continue
        if not all(_has_room(layout, name, open_hosts[shard]) for name in layout.instances_on[host]):
            continue
        others = {other for other in in_shard[shard] if other != host and layout.instances_on[other]}
        # Unless a keeper is to spare, the totals alone rule it out.
        if len(keepers[shard]) <= len(others) and _empty(mover, host, [keepers[shard] & others, others], at_odds):
            yield host


def _empty(mover: Mover, host: str, choices: Sequence[set[str]], at_odds: set[str]) -> bool:
    """All or none. `choices` are the hosts that may take its instances, the better ones first."""
    layout, kept = mover.layout, len(mover)
    shard, cause = layout.shard_of[host], Cause("pack", f"is on {host}, which can be emptied")
    all_hosts = {node.host for node in layout.shards[shard].hosts.nodes}
    leaving = [layout.instances[name] for name in sorted(layout.instances_on[host])]
    for each in sorted(leaving, key=lambda each: -sum(each.request.resources.values())):
        group = each.request.group
        apart = layout.hosts_of_group(each) if group and group.policy == "soft-anti-affinity" else set()
        avoided = dict.fromkeys(frozenset(all_hosts - (hosts - apart)) for hosts in choices)
        has_moved = any(mover.start(each.instance, cause, avoid) is None for avoid in avoided)
        if not has_moved or layout.shard_of[layout.host_of(each.instance)] != shard:
            mover.take_back(kept)
            return False
    projects = {each.request.project for each in leaving if dependencies_of(each.request).exist}
    if projects and not at_odds.issuperset(layout.in_conflict(projects)):
        mover.take_back(kept)
    return len(mover) > kept


def _is_movable(mover: Mover, host: str) -> bool:
    layout = mover.layout
    occupants = [layout.instances[name] for name in layout.instances_on[host]]
    return (
        len(layout.nodes_of[host]) == 1
        and all(each.is_final and not layout.is_pinned(each) for each in occupants)
        and not any(_prefers_apart(each.request) for each in occupants)
        and not mover.allowances.broken_by(each.request for each in occupants)
    )


def _prefers_apart(request: Request) -> bool:
    return any(rule.soft for rule in request.spread) or any(rule.weight for rule in request.anti_affinity)


def _has_room(layout: PlannedFleet, instance: str, among: Mask) -> bool:
    """On another host, before any move. It spares a trial that can only fail."""
    occupant = layout.instances[instance]
    node = layout.nodes[occupant.node_id]
    hosts = layout.shards[layout.shard_of[node.host]].hosts
    fits = among & (count_fitting(hosts, hosts.free, occupant.request.resources) >= 1)
    fits[hosts.row_of(node)] = False
    return bool(fits.any())


def _enough(hosts: Sequence[str], used: dict[str, Counter[str]], sizes: dict[str, Counter[str]]) -> set[str]:
    """The first of the hosts that have, in sum, what all of them use."""
    wanted = sum((used[host] for host in hosts), Counter[str]())
    chosen = set()
    for host in hosts:
        if wanted.keys() & sizes[host].keys():
            chosen.add(host)
            wanted -= sizes[host]
    return chosen


def _use_of(layout: PlannedFleet, host: str) -> Counter[str]:
    return sum(
        (Counter(layout.instances[name].request.resources) for name in layout.instances_on[host]), Counter[str]()
    )


def _size_of(layout: PlannedFleet, host: str) -> Counter[str]:
    each = (Counter({name: it.capacity for name, it in node.resources.items()}) for node in layout.nodes_of[host])
    return sum(each, Counter[str]())


def _holding(layout: PlannedFleet) -> set[str]:
    tables = (state.hosts for state in layout.shards.values())
    return {hosts.nodes[row].host for hosts in tables for row in hosts.has_nominations.nonzero()[0].tolist()}
