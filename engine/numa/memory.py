"""Choosing how much memory comes from each NUMA node."""

from collections.abc import Set

from shardsched.engine.numa.demand import NumaDemand
from shardsched.engine.numa.partitions import levelled
from shardsched.model.numa.assignment import ORDINARY_PAGES
from shardsched.model.numa.host_state import HostNumaState
from shardsched.model.numa.topology_masks import HostTopologyMasks

Placed = tuple[tuple[tuple[int, int], int], ...]


def place_memory(room: HostNumaState, demand: NumaDemand, home: Set[int]) -> Placed | None:
    """The kilobytes for each node and size of page, by the demand's policy. `home` are the instance's nodes."""
    placed = []
    for size, kilobytes in demand.memory:
        unit = size or 1024
        wanted = kilobytes // unit
        free = {node: room.memory.get((node, size), 0) // unit for node in room.masks.nodes}
        nodes = interleaved_over(room.masks, size, home) if demand.policy == "interleaved" else home
        parts = levelled(wanted, {node: free[node] for node in sorted(nodes)})
        if demand.policy == "preferred" and (short := wanted - sum(parts.values())):
            parts |= levelled(short, {node: left for node, left in free.items() if node not in home})
        # What no node has left of ordinary memory is overcommitted, as a plain instance's would be.
        may_float = demand.policy == "preferred" and size == ORDINARY_PAGES
        if sum(parts.values()) < wanted and not may_float:
            return None
        if demand.policy == "interleaved" and max(parts.values()) - min(parts.values()) > 1:
            return None
        placed += [((node, size), count * unit) for node, count in parts.items() if count]
    return tuple(sorted(placed))


def interleaved_over(machine: HostTopologyMasks, size: int, home: Set[int]) -> Set[int]:
    return home if len(home) > 1 else {node for node in machine.nodes if machine.memory.get((node, size))}


def fits_no_node(machine: HostTopologyMasks, demand: NumaDemand) -> bool:
    """Whether no node could hold the memory even if it were empty."""
    return not any(
        all(machine.memory.get((node, size), 0) >= kilobytes for size, kilobytes in demand.memory)
        for node in machine.nodes
    )
