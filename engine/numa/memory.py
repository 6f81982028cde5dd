"""Chooses how much memory comes from each NUMA node."""

from collections.abc import Set

from shardsched.engine.numa.demand import NumaDemand
from shardsched.engine.numa.host_state import HostNumaState
from shardsched.engine.numa.partitions import divide_evenly
from shardsched.model.numa.assignment import ORDINARY_PAGES
from shardsched.model.numa.topology_masks import HostTopologyMasks

MemoryByNode = tuple[tuple[tuple[int, int], int], ...]


def place_memory(state: HostNumaState, demand: NumaDemand, local_nodes: Set[int]) -> MemoryByNode | None:
    """Return the kilobytes per NUMA node and page size under the memory policy, or None if the memory does not fit.

    `local_nodes` are the NUMA nodes that the instance runs on.
    """
    placed = []
    for size, kilobytes in demand.memory:
        unit = size or 1024
        units_needed = kilobytes // unit
        free = {node: state.free_memory.get((node, size), 0) // unit for node in state.masks.nodes}
        nodes = interleaved_over(state.masks, size, local_nodes) if demand.policy == "interleaved" else local_nodes
        parts = divide_evenly(units_needed, {node: free[node] for node in sorted(nodes)})
        if demand.policy == "preferred" and (short := units_needed - sum(parts.values())):
            parts |= divide_evenly(short, {node: units for node, units in free.items() if node not in local_nodes})
        # Under "preferred", let ordinary memory be overcommitted, as it is for an instance without a NUMA layout.
        may_overcommit = demand.policy == "preferred" and size == ORDINARY_PAGES
        if sum(parts.values()) < units_needed and not may_overcommit:
            return None
        if demand.policy == "interleaved" and max(parts.values()) - min(parts.values()) > 1:
            return None
        placed += [((node, size), count * unit) for node, count in parts.items() if count]
    return tuple(sorted(placed))


def interleaved_over(masks: HostTopologyMasks, size: int, local_nodes: Set[int]) -> Set[int]:
    return local_nodes if len(local_nodes) > 1 else {node for node in masks.nodes if masks.memory.get((node, size))}


def memory_fits_one_node(topology: HostTopologyMasks, demand: NumaDemand) -> bool:
    """Return whether some NUMA node is large enough to hold all the requested memory when the host is empty."""
    memory, needs = topology.memory, demand.memory
    return any(all(memory.get((node, size), 0) >= kilobytes for size, kilobytes in needs) for node in topology.nodes)
