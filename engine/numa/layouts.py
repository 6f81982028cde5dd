"""Finds the layouts (assignments of CPUs, memory and devices) on one host that best meet an instance's preferences."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from shardsched.engine.numa.cpus import TieBreaks
from shardsched.engine.numa.demand import NumaDemand, SoftPreference
from shardsched.engine.numa.host_state import HostNumaState
from shardsched.engine.numa.search import LayoutSearch
from shardsched.model import limits
from shardsched.model.numa.assignment import Assignment
from shardsched.model.numa.cpu_lists import union

_NO_TIE_BREAKS = TieBreaks()


class Layouts(NamedTuple):
    assignments: tuple[Assignment, ...]  # All are equally good.
    # How many preferences are not met. A partly met burst (a CPU pool's optional extra CPUs) adds a fraction.
    unmet_preferences: float = 0.0


class LayoutResult(NamedTuple):
    """One layout, with the state that the host would have after taking it."""

    assignment: Assignment
    state_after: HostNumaState


def fits(state: HostNumaState | None, demand: NumaDemand) -> bool:
    return state is not None and _first_layout(state, demand, demand) is not None


@functools.lru_cache(maxsize=16_384)
def best_layouts(
    state: HostNumaState, demand: NumaDemand, tie_breaks: TieBreaks = _NO_TIE_BREAKS
) -> Sequence[LayoutResult]:
    """Return the best results of `layouts_meeting_most_preferences()`, each with the host's resulting state.

    The tightest fit comes first.
    """
    assignments = layouts_meeting_most_preferences(state, demand, tie_breaks).assignments
    if len(assignments) > 1:
        current = tie_breaks.current_assignment
        # Prefer the layouts that change a resized instance's assignment least, and then those on the fewest NUMA nodes.
        ranks = [(-_retention_score(layout, current), len(_nodes_used(state, layout))) for layout in assignments]
        best = min(ranks)
        assignments = tuple(assignment for assignment, rank in zip(assignments, ranks, strict=True) if rank == best)
    results = (LayoutResult(layout, state.with_assignment(layout, demand.non_pool_vcpus)) for layout in assignments)
    return tuple(sorted(results, key=lambda result: _remaining_capacity(*result)) if len(assignments) > 1 else results)


def layouts_meeting_most_preferences(
    state: HostNumaState, demand: NumaDemand, tie_breaks: TieBreaks = _NO_TIE_BREAKS
) -> Layouts:
    """Return the layouts that meet the most preferences. If `fits()` returns True, there is at least one."""
    # First try with every preference as a requirement. If that fails, or a pool has a burst, add the preferences one at
    # a time, in order of importance, and keep each one that can still be met.
    strict_demand = demand.with_required(*demand.preferences)
    if not demand.bursts and (assignments := tuple(LayoutSearch(state, strict_demand, demand, tie_breaks).layouts())):
        return Layouts(assignments)
    if not (layout := _first_layout(state, demand, demand)):
        return Layouts(())
    strict_demand = demand
    unmet_count = 0.0
    for preference in demand.preferences:
        if better := _first_layout(state, strict_demand.with_required(preference), demand):
            strict_demand, layout = strict_demand.with_required(preference), better
        else:
            unmet_count += 1
    for preference in demand.bursts:
        cpus, better = _largest_burst(state, strict_demand, demand, preference)
        strict_demand, layout = strict_demand.with_required(preference._replace(value=cpus)), better or layout
        unmet_count += 1 - cpus / preference.value
    # A search with tie-breaks can exhaust its budget and find nothing. Then use `layout`, which was found without them.
    return Layouts(tuple(LayoutSearch(state, strict_demand, demand, tie_breaks).layouts()) or (layout,), unmet_count)


def _retention_score(assignment: Assignment, current: Assignment | None) -> float:
    """Score how much of its current CPUs, memory and devices a resized instance would keep.

    One device outweighs any number of CPUs, and one CPU outweighs any number of memory nodes.
    """
    if current is None:
        return 0
    devices = len({share.id for share in assignment.devices} & {share.id for share in current.devices})
    nodes = (assignment.memory_nodes & current.memory_nodes).bit_count()
    return (devices * limits.CPUS + (assignment.pinned & current.pinned).bit_count()) * limits.NUMA_NODES + nodes


def _nodes_used(state: HostNumaState, assignment: Assignment) -> set[int]:
    cpus = union(pool.cpus | pool.allowed_cpus for pool in assignment.pools if pool.type != "system")
    device_nodes = {share.node for share in assignment.devices}
    return {node for node, node_cpus in state.masks.nodes.items() if node_cpus & cpus} | device_nodes


def _remaining_capacity(assignment: Assignment, after: HostNumaState) -> tuple[int, ...]:
    """Return a sort key: the capacity left on the assignment's devices, and then on its NUMA nodes."""
    nodes = _nodes_used(after, assignment) or {node for (node, _), _ in assignment.memory}
    return (
        sum(after.free_devices[share.id] for share in assignment.devices),
        sum(after.free_devices[device.id] for device in after.masks.devices if device.node in nodes),
        sum(map(after.unguaranteed_cpu_count_on, nodes)),
        sum(free for (node, _), free in after.free_memory.items() if node in nodes),
    )


def _first_layout(state: HostNumaState, demand: NumaDemand, hard_demand: NumaDemand) -> Assignment | None:
    """Return any layout for `demand`. `hard_demand` is the demand before preferences were turned into requirements."""
    return next(LayoutSearch(state, demand, hard_demand, _NO_TIE_BREAKS).layouts(), None)


def _largest_burst(
    state: HostNumaState, strict_demand: NumaDemand, hard_demand: NumaDemand, preference: SoftPreference
) -> tuple[int, Assignment | None]:
    """Return the most CPUs that a bursting pool can get, found by binary search, and a layout with that many.

    The layout is None if the pool can get no extra CPUs.
    """
    index = preference.pool_index or 0
    low, high, best = strict_demand.pools[index].cpus, preference.value, None
    cpu_count = high
    while low < high:
        layout = _first_layout(state, strict_demand.with_required(preference._replace(value=cpu_count)), hard_demand)
        # A pool that needs whole cores can get more than `cpu_count` CPUs, so check the burst limit too.
        if layout and layout.pools[index].cpus.bit_count() <= preference.value:
            low, best = cpu_count, layout
        else:
            high = cpu_count - 1
        cpu_count = (low + high + 1) // 2
    return low, best
