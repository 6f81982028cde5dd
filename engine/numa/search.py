"""Enumerates an instance's possible layouts on one host, choosing devices, then NUMA nodes, then memory, then CPUs.

A layout is an assignment of exact CPUs, memory and devices. Here a "node" is a NUMA node, and CPU sets are bit masks.
"""

import functools
import math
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

# The maximum number of layouts for each set of nodes. The best layouts are found first, so more would rarely help.
_MAX_LAYOUTS = 16


class PoolPlacement(NamedTuple):
    nodes: tuple[int, ...]  # The NUMA nodes of a CPU pool.
    masks: tuple[int, ...]  # The CPUs that the pool may use on each of those nodes.


NodeIds = tuple[int, ...]
DeviceShares = tuple[DeviceShare, ...]
Placements = tuple[PoolPlacement, ...]
PlacedPools = Sequence[tuple[PoolDemand, PoolPlacement]]


@functools.lru_cache(maxsize=4096)
def eligible_cpus(topology: HostTopologyMasks, pool: PoolDemand) -> int:
    """Return the CPUs that the pool could use on an empty host."""
    cpus = topology.matching_cpus(pool.core_type, pool.min_mhz)
    if pool.type != "exclusive":
        return cpus
    return (
        topology.keep_only_whole_cores(cpus & topology.pinnable) if pool.needs_whole_cores else cpus & topology.pinnable
    )


@functools.lru_cache(maxsize=4096)
def exceeds_one_node(topology: HostTopologyMasks, pool: PoolDemand) -> bool:
    """Return whether the pool is too large for every single NUMA node, even on an empty host."""
    cpus = eligible_cpus(topology, pool)
    return pool.spread == 1 and all((node & cpus).bit_count() < pool.cpus for node in topology.nodes.values())


class LayoutSearch:
    """One bounded search for layouts.

    `hard_demand` has the request's hard requirements. `demand` has them too, plus any preferences to treat as required.
    Only `hard_demand` decides whether a pool may span NUMA nodes, so that a preference never splits a pool.
    """

    def __init__(
        self, state: HostNumaState, demand: NumaDemand, hard_demand: NumaDemand, tie_breaks: TieBreaks
    ) -> None:
        self.gave_up = False
        self._state, self._topology = state, state.masks
        self._demand, self._hard_demand, self._tie_breaks = demand, hard_demand, tie_breaks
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
            yield from islice(self._layouts_on(nodes), _MAX_LAYOUTS)
        except SearchBudgetExhausted:
            self.gave_up = True

    def _layouts_on(self, nodes: NodeIds) -> Iterator[Assignment]:
        for device_shares in devices.device_choices(
            self._state, self._demand.devices, nodes, self._tie_breaks, self._budget
        ):
            device_nodes = {share.node for share in device_shares}
            for placements in self._place_pools(nodes, device_nodes, (), self._shared_demands):
                if layout := self._to_assignment(nodes, placements, device_shares):
                    yield layout

    def _place_pools(
        self, nodes: NodeIds, device_nodes: set[int], placements: Placements, shared_demands: list[SharedCpuDemand]
    ) -> Iterator[Placements]:
        """Yield each way to choose nodes for the remaining CPU pools. `placements` has the choices made so far."""
        if len(placements) == len(self._demand.pools):
            yield placements
            return
        pool, state = self._demand.pools[len(placements)], self._state
        if pool.type == "system":
            yield from self._place_pools(nodes, device_nodes, (*placements, PoolPlacement((), ())), shared_demands)
            return
        pinnable = state.free_cpus_in_whole_cores if pool.needs_whole_cores else state.free_cpus
        usable = state.shared_cpus if pool.type == "shared" else pinnable
        for placement in self._placements_for(pool, self._hard_demand.pools[len(placements)], nodes, usable):
            self._budget.spend()
            if pool.near_devices and not device_nodes.issubset(placement.nodes):
                continue
            demands_with_pool = [*shared_demands, (union(placement.masks) & usable, pool.cpus)]
            if can_supply(state.free_cpus | state.shared_cpus, demands_with_pool):
                yield from self._place_pools(nodes, device_nodes, (*placements, placement), demands_with_pool)

    def _placements_for(
        self, pool: PoolDemand, hard_pool: PoolDemand, nodes: NodeIds, usable: int
    ) -> Iterator[PoolPlacement]:
        """Yield each set of NUMA nodes with enough usable CPUs. For a `same_cache` pool, choose one cache per node."""
        topology = self._topology
        cpus = eligible_cpus(topology, pool)
        may_span_nodes = (
            not pool.same_cache and len(nodes) > 1 and (pool.type == "shared" or exceeds_one_node(topology, hard_pool))
        )
        min_cpus = 1 if may_span_nodes else pool.cpus // pool.spread
        masks_by_node: dict[int, list[int]] = {}
        for node in nodes:
            masks = (mask & cpus for mask in (topology.caches[node] if pool.same_cache else (topology.nodes[node],)))
            if large_enough_masks := [mask for mask in masks if (mask & usable).bit_count() >= min_cpus]:
                masks_by_node[node] = sorted(large_enough_masks, key=lambda mask: (mask & usable).bit_count())
        order = list(masks_by_node)
        if may_span_nodes:
            # Try the nodes with the most usable CPUs first. A node's last mask is its largest.
            order.sort(key=lambda node: -(masks_by_node[node][-1] & usable).bit_count())
        node_counts = range(1, len(order) + 1) if may_span_nodes else (pool.spread,)
        for node_count in node_counts:
            # Skip this number of nodes if even the nodes with the most usable CPUs have too few.
            if sum(sorted((masks_by_node[node][-1] & usable).bit_count() for node in order)[-node_count:]) >= pool.cpus:
                for subset in combinations(order, node_count):
                    yield from (
                        PoolPlacement(subset, masks) for masks in product(*(masks_by_node[node] for node in subset))
                    )

    def _to_assignment(self, nodes: NodeIds, placements: Placements, device_shares: DeviceShares) -> Assignment | None:
        """Choose the memory and the exact CPUs for pools whose nodes are chosen. Return None if they do not fit."""
        state, demand = self._state, self._demand
        placed_pools = list(zip(demand.pools, placements, strict=True))
        cpu_nodes = _nodes_of(placed_pools, "exclusive") or _nodes_of(placed_pools, "shared")
        local_nodes = cpu_nodes or {share.node for share in device_shares}
        memory_may_span_nodes = not local_nodes and len(nodes) > 1
        # Under the "bound" policy, memory may span nodes only if it fits in no single node, even on an empty host.
        if memory_may_span_nodes and demand.policy == "bound" and memory_fits_one_node(self._topology, demand):
            return None
        if (memory := place_memory(state, demand, local_nodes or set(nodes))) is None:
            return None
        sharable = self._topology.sharable
        shared = [
            (union(placement.masks) & sharable, pool.cpus) for pool, placement in placed_pools if pool.type == "shared"
        ]
        exclusive = [(pool, placement) for pool, placement in placed_pools if pool.type == "exclusive"]
        if (pinned := self._pin_pools(exclusive, [], [*self._shared_demands, *shared])) is None:
            return None
        still_shared = state.shared_cpus & ~union(pinned.values())

        def pool_cpus(pool: PoolDemand, placement: PoolPlacement) -> PoolCpus:
            if pool.type == "shared":
                allowed_cpus = union(placement.masks)
                return PoolCpus(pool.name, pool.type, pool.amount, allowed_cpus & still_shared, allowed_cpus)
            return PoolCpus(pool.name, pool.type, pool.amount, pinned.get(pool.name, self._topology.reserved))

        memory_nodes = mask_of(node for node in local_nodes if self._topology.has_memory(node)) if demand.pools else 0
        return Assignment(tuple(pool_cpus(*pair) for pair in placed_pools), memory, memory_nodes, device_shares)

    def _pin_pools(
        self,
        placed_pools: PlacedPools,
        requirements: list[tuple[str, CpuRequirement]],
        shared_demands: list[SharedCpuDemand],
    ) -> dict[str, int] | None:
        """Return each exclusive pool's CPUs, or None if the pools cannot be pinned.

        Try each way to divide a pool's CPU count among its NUMA nodes, and use the first way that can be pinned.
        """
        state = self._state
        if not placed_pools:
            # Every pool's CPU count is now divided among its nodes. `pin` expects whole-core requirements first.
            requirements = sorted(requirements, key=lambda named: not named[1].needs_whole_cores)
            cpu_masks = pin(
                state, [requirement for _, requirement in requirements], shared_demands, self._tie_breaks, self._budget
            )
            if cpu_masks is None:
                return None
            pinned: dict[str, int] = {}
            for (name, _), cpus in zip(requirements, cpu_masks, strict=True):
                pinned[name] = pinned.get(name, 0) | cpus
            return pinned
        pool, placement = placed_pools[0]
        pinnable = state.free_cpus_in_whole_cores if pool.needs_whole_cores else state.free_cpus
        max_counts = [(mask & pinnable).bit_count() for mask in placement.masks]
        if pool.spread > 1:
            max_counts = [min(free, math.ceil(pool.cpus / pool.spread)) for free in max_counts]
        min_count = pool.cpus // pool.spread if pool.spread > 1 else 1
        for counts in splits(pool.cpus, max_counts, min_count):
            self._budget.spend()
            masks_and_counts = zip(placement.masks, counts, strict=True)
            pool_requirements = [
                (pool.name, CpuRequirement(mask, count, pool.needs_whole_cores)) for mask, count in masks_and_counts
            ]
            pinned_by_pool = self._pin_pools(placed_pools[1:], [*requirements, *pool_requirements], shared_demands)
            if pinned_by_pool is not None:
                return pinned_by_pool
        return None


def _nodes_of(placed_pools: PlacedPools, pool_type: str) -> set[int]:
    return {node for pool, placement in placed_pools if pool.type == pool_type for node in placement.nodes}
