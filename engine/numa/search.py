"""Enumerates an instance's possible layouts on one host, choosing devices, then NUMA nodes, then memory, then CPUs."""

import functools
from collections.abc import Iterator, Sequence
from itertools import combinations, islice, product
from typing import NamedTuple

from shardsched.engine.numa import devices
from shardsched.engine.numa.cpus import CpuRequirement, TieBreaks, pin
from shardsched.engine.numa.demand import NumaDemand, PoolDemand
from shardsched.engine.numa.host_state import HostNumaState
from shardsched.engine.numa.memory import memory_fits_one_node, place_memory
from shardsched.engine.numa.partitions import SearchBudget, SearchBudgetExhausted, splits
from shardsched.model.decision import DeviceShare
from shardsched.model.numa.assignment import Assignment, PoolCpus
from shardsched.model.numa.cpu_lists import mask_of, union
from shardsched.model.numa.shared_cpus import SharedCpuDemand, can_supply
from shardsched.model.numa.topology_masks import HostTopologyMasks

# The most layouts to take from one search. The best come first, so more would rarely help.
_LAYOUTS_COMPARED = 16


class PoolPlacement(NamedTuple):
    nodes: tuple[int, ...]  # The NUMA nodes of a CPU pool.
    masks: tuple[int, ...]  # The CPUs that the pool may use on each of those nodes.


NodeIds = tuple[int, ...]
Shares = tuple[DeviceShare, ...]
Placements = tuple[PoolPlacement, ...]
PlacedPools = Sequence[tuple[PoolDemand, PoolPlacement]]


@functools.lru_cache(maxsize=4096)
def eligible_cpus(topology: HostTopologyMasks, pool: PoolDemand) -> int:
    """Return the CPUs that the pool could use on an empty host."""
    cpus = topology.matching_cpus(pool.core_type, pool.min_mhz)
    if pool.type != "exclusive":
        return cpus
    return topology.in_whole_cores(cpus & topology.pinnable) if pool.whole_cores else cpus & topology.pinnable


@functools.lru_cache(maxsize=4096)
def exceeds_one_node(topology: HostTopologyMasks, pool: PoolDemand) -> bool:
    """Return whether the pool is too large for every single NUMA node, even on an empty host."""
    cpus = eligible_cpus(topology, pool)
    return pool.spread == 1 and all((node & cpus).bit_count() < pool.cpus for node in topology.nodes.values())


class LayoutSearch:
    """One bounded search for layouts.

    The caller may turn preferences into requirements, and `original` is the demand without that change. Only `original`
    decides whether a pool may span NUMA nodes, so that a preference never causes a pool to span nodes.
    """

    def __init__(self, state: HostNumaState, demand: NumaDemand, original: NumaDemand, ties: TieBreaks) -> None:
        self.gave_up = False
        self._state, self._topology = state, state.masks
        self._demand, self._original, self._tie_breaks = demand, original, ties
        self._shared_demands = state.shared_cpu_demands(demand.non_pool_vcpus)
        self._budget = SearchBudget()

    def layouts(self) -> Iterator[Assignment]:
        """Yield the single-node layouts. If there are none, or this is a resize, also yield multi-node layouts."""
        state, nodes = self._state, tuple(self._topology.nodes)
        system_cpus = sum(pool.cpus for pool in self._demand.pools if pool.type == "system")
        if state.violations or system_cpus > state.free_system_vcpus:
            return
        has_single_node_layout = False
        for node in nodes:
            for layout in self._limited_layouts_on((node,)):
                has_single_node_layout = True
                yield layout
        if len(nodes) > 1 and (not has_single_node_layout or self._tie_breaks.current_assignment):
            yield from self._limited_layouts_on(nodes)

    def _limited_layouts_on(self, nodes: NodeIds) -> Iterator[Assignment]:
        self._budget = SearchBudget()
        try:
            yield from islice(self._layouts_on(nodes), _LAYOUTS_COMPARED)
        except SearchBudgetExhausted:
            self.gave_up = True

    def _layouts_on(self, nodes: NodeIds) -> Iterator[Assignment]:
        for shares in devices.choices(self._state, self._demand.devices, nodes, self._tie_breaks, self._budget):
            near = {share.node for share in shares}
            for placements in self._place_pools(nodes, near, (), self._shared_demands):
                if layout := self._to_assignment(nodes, placements, shares):
                    yield layout

    def _place_pools(
        self, nodes: NodeIds, near: set[int], placements: Placements, shared_demands: list[SharedCpuDemand]
    ) -> Iterator[Placements]:
        if len(placements) == len(self._demand.pools):
            yield placements
            return
        pool, state = self._demand.pools[len(placements)], self._state
        if pool.type == "system":
            yield from self._place_pools(nodes, near, (*placements, PoolPlacement((), ())), shared_demands)
            return
        pinnable = state.in_whole_cores if pool.whole_cores else state.free_cpus
        usable = state.shared_cpus if pool.type == "shared" else pinnable
        for placement in self._options(pool, self._original.pools[len(placements)], nodes, usable):
            self._budget.spend()
            if pool.near_devices and not near.issubset(placement.nodes):
                continue
            extended = [*shared_demands, (union(placement.masks) & usable, pool.cpus)]
            if can_supply(state.free_cpus | state.shared_cpus, extended):
                yield from self._place_pools(nodes, near, (*placements, placement), extended)

    def _options(self, pool: PoolDemand, original: PoolDemand, nodes: NodeIds, usable: int) -> Iterator[PoolPlacement]:
        """Yield each set of NUMA nodes, or of caches within them, that has enough usable CPUs for the pool."""
        topology = self._topology
        cpus = eligible_cpus(topology, pool)
        may_span = not pool.same_cache and len(nodes) > 1
        spans = may_span and (pool.type == "shared" or exceeds_one_node(topology, original))
        least = 1 if spans else pool.cpus // pool.spread
        places: dict[int, list[int]] = {}
        for node in nodes:
            masks = (mask & cpus for mask in (topology.caches[node] if pool.same_cache else (topology.nodes[node],)))
            if enough := [mask for mask in masks if (mask & usable).bit_count() >= least]:
                places[node] = sorted(enough, key=lambda mask: (mask & usable).bit_count())
        order = sorted(places, key=lambda node: -(places[node][-1] & usable).bit_count()) if spans else list(places)
        node_counts = range(1, len(order) + 1) if spans else (pool.spread,)
        for size in node_counts:
            if sum(sorted((places[node][-1] & usable).bit_count() for node in order)[-size:]) >= pool.cpus:
                for subset in combinations(order, size):
                    yield from (PoolPlacement(subset, masks) for masks in product(*(places[node] for node in subset)))

    def _to_assignment(self, nodes: NodeIds, placements: Placements, shares: Shares) -> Assignment | None:
        state, demand = self._state, self._demand
        placed_pools = list(zip(demand.pools, placements, strict=True))
        cpu_nodes = _nodes_of(placed_pools, "exclusive") or _nodes_of(placed_pools, "shared")
        local_nodes = cpu_nodes or {share.node for share in shares}
        spans_nodes = not local_nodes and len(nodes) > 1
        if spans_nodes and demand.policy == "bound" and memory_fits_one_node(self._topology, demand):
            return None
        if (memory := place_memory(state, demand, local_nodes or set(nodes))) is None:
            return None
        sharable = self._topology.sharable
        shared = [(union(place.masks) & sharable, pool.cpus) for pool, place in placed_pools if pool.type == "shared"]
        exclusive = [(pool, placement) for pool, placement in placed_pools if pool.type == "exclusive"]
        if (pinned := self._pin_pools(exclusive, [], [*self._shared_demands, *shared])) is None:
            return None
        still_shared = state.shared_cpus & ~union(pinned.values())

        def pool_cpus(pool: PoolDemand, placement: PoolPlacement) -> PoolCpus:
            if pool.type == "shared":
                within = union(placement.masks)
                return PoolCpus(pool.name, pool.type, pool.amount, within & still_shared, within)
            return PoolCpus(pool.name, pool.type, pool.amount, pinned.get(pool.name, self._topology.reserved))

        local = mask_of(node for node in local_nodes if self._topology.has_memory(node)) if demand.pools else 0
        return Assignment(tuple(pool_cpus(*pair) for pair in placed_pools), memory, local, shares)

    def _pin_pools(
        self, placed_pools: PlacedPools, parts: list[tuple[str, CpuRequirement]], shared_demands: list[SharedCpuDemand]
    ) -> dict[str, int] | None:
        """Return each exclusive pool's CPUs, using the first division of the pools over their NUMA nodes that works."""
        state = self._state
        if not placed_pools:
            parts = sorted(parts, key=lambda named: not named[1].whole_cores)
            cpu_masks = pin(state, [part for _, part in parts], shared_demands, self._tie_breaks, self._budget)
            if cpu_masks is None:
                return None
            pinned: dict[str, int] = {}
            for (name, _), cpus in zip(parts, cpu_masks, strict=True):
                pinned[name] = pinned.get(name, 0) | cpus
            return pinned
        pool, placement = placed_pools[0]
        pinnable = state.in_whole_cores if pool.whole_cores else state.free_cpus
        most = [(mask & pinnable).bit_count() for mask in placement.masks]
        if pool.spread > 1:
            most = [min(free, -(-pool.cpus // pool.spread)) for free in most]
        for counts in splits(pool.cpus, most, pool.cpus // pool.spread if pool.spread > 1 else 1):
            self._budget.spend()
            node_shares = zip(placement.masks, counts, strict=True)
            pool_parts = [(pool.name, CpuRequirement(mask, count, pool.whole_cores)) for mask, count in node_shares]
            if (later := self._pin_pools(placed_pools[1:], [*parts, *pool_parts], shared_demands)) is not None:
                return later
        return None


def _nodes_of(placed_pools: PlacedPools, kind: str) -> set[int]:
    return {node for pool, placement in placed_pools if pool.type == kind for node in placement.nodes}
