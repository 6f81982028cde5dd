"""The best ways to lay an instance out on one host, with as many of its preferences as can be had."""

import functools
from typing import NamedTuple

from shardsched.engine.numa.cpus import TieBreaks
from shardsched.engine.numa.demand import NumaDemand, SoftPreference
from shardsched.engine.numa.search import LayoutSearch
from shardsched.model import limits
from shardsched.model.numa.assignment import Assignment
from shardsched.model.numa.cpu_lists import union
from shardsched.model.numa.host_state import HostNumaState

_NO_TASTE = TieBreaks()


class Layouts(NamedTuple):
    """`missed` counts the preferences that they do not meet; part of a burst counts in part."""

    ways: tuple[Assignment, ...]
    missed: float = 0.0


class Outcome(NamedTuple):
    assignment: Assignment
    after: HostNumaState


def fits(room: HostNumaState, demand: NumaDemand) -> bool:
    return _first(room, demand, demand) is not None


@functools.lru_cache(maxsize=16_384)
def outcomes(room: HostNumaState, demand: NumaDemand, taste: TieBreaks = _NO_TASTE) -> tuple[Outcome, ...]:
    """The layouts that are best for the instance itself, with what each leaves. The tightest fit is first."""
    ways = layouts(room, demand, taste).ways
    if len(ways) > 1:
        ranks = [(-_kept(way, taste.now), len(_nodes_used(room, way))) for way in ways]
        best = min(ranks)
        ways = tuple(way for way, rank in zip(ways, ranks, strict=True) if rank == best)
    found = (Outcome(way, room.after(way, demand.plain)) for way in ways)
    return tuple(sorted(found, key=lambda outcome: _slack(*outcome)) if len(ways) > 1 else found)


def layouts(room: HostNumaState, demand: NumaDemand, taste: TieBreaks = _NO_TASTE) -> Layouts:
    """There are some whenever the demand `fits`."""
    granted, missed = demand.granting(*demand.wishes), 0.0
    if not demand.bursts and (ways := tuple(LayoutSearch(room, granted, demand, taste).layouts())):
        return Layouts(ways)
    if not (found := _first(room, demand, demand)):
        return Layouts(())
    granted = demand
    for wish in demand.wishes:
        if better := _first(room, granted.granting(wish), demand):
            granted, found = granted.granting(wish), better
        else:
            missed += 1
    for wish in demand.bursts:
        cpus, better = _largest_burst(room, granted, demand, wish)
        granted, found = granted.granting(wish._replace(value=cpus)), better or found
        missed += 1 - cpus / wish.value
    # A search that keeps to a taste may run out of effort where one that does not has succeeded.
    return Layouts(tuple(LayoutSearch(room, granted, demand, taste).layouts()) or (found,), missed)


def _kept(way: Assignment, now: Assignment | None) -> float:
    """How much of what the instance has it would keep. A device counts for more than any number of CPUs."""
    if now is None:
        return 0
    devices = len({share.id for share in way.devices} & {share.id for share in now.devices})
    nodes = (way.memory_nodes & now.memory_nodes).bit_count()
    return (devices * limits.CPUS + (way.pinned & now.pinned).bit_count()) * limits.NUMA_NODES + nodes


def _nodes_used(room: HostNumaState, way: Assignment) -> set[int]:
    cpus = union(pool.cpus | pool.within for pool in way.pools if pool.type != "system")
    return {node for node, own in room.masks.nodes.items() if own & cpus} | {share.node for share in way.devices}


def _slack(way: Assignment, after: HostNumaState) -> tuple[int, ...]:
    """What stays free of the devices that it uses, and then of its nodes."""
    nodes = _nodes_used(after, way) or {node for (node, _), _ in way.memory}
    return (
        sum(after.devices[share.id] for share in way.devices),
        sum(after.devices[slot.id] for slot in after.masks.devices if slot.node in nodes),
        sum(map(after.unguaranteed_on, nodes)),
        sum(free for (node, _), free in after.memory.items() if node in nodes),
    )


def _first(room: HostNumaState, demand: NumaDemand, stated: NumaDemand) -> Assignment | None:
    return next(LayoutSearch(room, demand, stated, _NO_TASTE).layouts(), None)


def _largest_burst(
    room: HostNumaState, granted: NumaDemand, stated: NumaDemand, wish: SoftPreference
) -> tuple[int, Assignment | None]:
    index = wish.pool or 0
    low, high, best = granted.pools[index].cpus, wish.value, None
    trying = high
    while low < high:
        found = _first(room, granted.granting(wish._replace(value=trying)), stated)
        # Rounding up to whole cores must not carry it past the burst.
        if found and found.pools[index].cpus.bit_count() <= wish.value:
            low, best = trying, found
        else:
            high = trying - 1
        trying = (low + high + 1) // 2
    return low, best
