"""Chooses how much of an instance's memory comes from each NUMA node."""

from collections.abc import Set

from shardsched.engine.numa.demand import NumaDemand
from shardsched.engine.numa.host_state import HostNumaState
from shardsched.engine.numa.partitions import divide_evenly
from shardsched.model.numa.assignment import ORDINARY_PAGES
from shardsched.model.numa.topology_masks import HostTopologyMasks

MemoryByNode = tuple[tuple[tuple[int, int], int], ...]  # ((NUMA node, page size in kB), kilobytes) pairs.


def place_memory(state: HostNumaState, demand: NumaDemand, local_nodes: Set[int]) -> MemoryByNode | None:
    """Return the kilobytes per NUMA node and page size under the memory policy, or None if the memory does not fit.

    `local_nodes` are the NUMA nodes that the instance runs on.
    """
    placed = []
    for page_kb, kilobytes in demand.memory:
        unit = page_kb or 1024  # Ordinary memory has the page size 0, and its unit is one megabyte.
        units_needed = kilobytes // unit
        free = {node: state.free_memory.get((node, page_kb), 0) // unit for node in state.masks.nodes}
        nodes = interleaved_over(state.masks, page_kb, local_nodes) if demand.policy == "interleaved" else local_nodes
        units_by_node = divide_evenly(units_needed, {node: free[node] for node in sorted(nodes)})
        if demand.policy == "preferred" and (missing_units := units_needed - sum(units_by_node.values())):
            free_on_other_nodes = {node: units for node, units in free.items() if node not in local_nodes}
            units_by_node |= divide_evenly(missing_units, free_on_other_nodes)
        # Under "preferred", let ordinary memory be overcommitted, as it is for an instance without a NUMA layout.
        may_overcommit = demand.policy == "preferred" and page_kb == ORDINARY_PAGES
        if sum(units_by_node.values()) < units_needed and not may_overcommit:
            return None
        if demand.policy == "interleaved" and max(units_by_node.values()) - min(units_by_node.values()) > 1:
            return None
        placed += [((node, page_kb), count * unit) for node, count in units_by_node.items() if count]
    return tuple(sorted(placed))


def interleaved_over(masks: HostTopologyMasks, page_kb: int, local_nodes: Set[int]) -> Set[int]:
    """Return the NUMA nodes to interleave memory over.

    If the instance runs on several nodes, use those. Otherwise use every node that has memory of this page size.
    """
    return local_nodes if len(local_nodes) > 1 else {node for node in masks.nodes if masks.memory.get((node, page_kb))}


def memory_fits_one_node(topology: HostTopologyMasks, demand: NumaDemand) -> bool:
    """Return whether some NUMA node is large enough to hold all the requested memory when the host is empty."""
    memory, needs = topology.memory, demand.memory
    return any(
        all(memory.get((node, page_kb), 0) >= kilobytes for page_kb, kilobytes in needs) for node in topology.nodes
    )
