"""Every different way to lay an instance out on one host: first devices, then nodes, memory and at last CPUs."""

import functools
from collections.abc import Iterator, Sequence
from itertools import combinations, islice, product
from typing import NamedTuple

from shardsched.engine.numa import devices
from shardsched.engine.numa.cpus import CpuRequirement, TieBreaks, pin
from shardsched.engine.numa.demand import NumaDemand, PoolDemand
from shardsched.engine.numa.memory import fits_no_node, place_memory
from shardsched.engine.numa.partitions import SearchBudget, SearchBudgetExhausted, splits
from shardsched.model.decision import DeviceShare
from shardsched.model.numa.assignment import Assignment, PoolCpus
from shardsched.model.numa.cpu_lists import mask_of, union
from shardsched.model.numa.host_state import HostNumaState
from shardsched.model.numa.shared_cpus import SharedCpuDemand, covers
from shardsched.model.numa.topology_masks import HostTopologyMasks

# Of one node, or else of the whole host. They come best first, so more would seldom change the choice.
_LAYOUTS_COMPARED = 16


class PoolPlacement(NamedTuple):
    """The nodes of a pool, and on each the CPUs that it may have."""

    nodes: tuple[int, ...]
    masks: tuple[int, ...]


@functools.lru_cache(maxsize=4096)
def eligible(machine: HostTopologyMasks, pool: PoolDemand) -> int:
    """The CPUs that the pool could have on an empty host."""
    cpus = machine.matching_cpus(pool.core_type, pool.mhz)
    if pool.type != "exclusive":
        return cpus
    return machine.in_whole_cores(cpus & machine.pinnable) if pool.whole else cpus & machine.pinnable


@functools.lru_cache(maxsize=4096)
def too_large(machine: HostTopologyMasks, pool: PoolDemand) -> bool:
    """Whether no node could hold the pool even if it were empty."""
    cpus = eligible(machine, pool)
    return pool.spread == 1 and all((node & cpus).bit_count() < pool.cpus for node in machine.nodes.values())


class LayoutSearch:
    """`stated` is the demand before any wish was granted. A wish never lets a pool leave its one node."""

    def __init__(self, room: HostNumaState, demand: NumaDemand, stated: NumaDemand, taste: TieBreaks) -> None:
        self.gave_up = False
        self._room, self._machine, self._demand, self._stated, self._taste = room, room.masks, demand, stated, taste
        self._owed = room.guarantees(demand.plain)
        self._effort = SearchBudget()

    def layouts(self) -> Iterator[Assignment]:
        """Those that are all on one node, if there are any."""
        room, nodes = self._room, tuple(self._machine.nodes)
        if room.violations or sum(pool.cpus for pool in self._demand.pools if pool.type == "system") > room.system_free:
            return
        found = False
        for node in nodes:
            for layout in self._bounded((node,)):
                found = True
                yield layout
        if len(nodes) > 1 and (not found or self._taste.now):
            yield from self._bounded(nodes)

    def _bounded(self, nodes: tuple[int, ...]) -> Iterator[Assignment]:
        self._effort = SearchBudget()
        try:
            yield from islice(self._within(nodes), _LAYOUTS_COMPARED)
        except SearchBudgetExhausted:
            self.gave_up = True

    def _within(self, nodes: tuple[int, ...]) -> Iterator[Assignment]:
        for shares in devices.choices(self._room, self._demand.devices, nodes, self._taste, self._effort):
            near = {share.node for share in shares}
            for seats in self._seatings(nodes, near, (), self._owed):
                if layout := self._completed(nodes, seats, shares):
                    yield layout

    def _seatings(
        self, nodes: tuple[int, ...], near: set[int], seats: tuple[PoolPlacement, ...], owed: list[SharedCpuDemand]
    ) -> Iterator[tuple[PoolPlacement, ...]]:
        if len(seats) == len(self._demand.pools):
            yield seats
            return
        pool, room = self._demand.pools[len(seats)], self._room
        if pool.type == "system":
            yield from self._seatings(nodes, near, (*seats, PoolPlacement((), ())), owed)
            return
        usable = room.shared if pool.type == "shared" else room.in_whole_cores if pool.whole else room.free
        for seat in self._seats(pool, self._stated.pools[len(seats)], nodes, usable):
            self._effort.spend()
            if pool.near and not near.issubset(seat.nodes):
                continue
            with_it = [*owed, (union(seat.masks) & usable, pool.cpus)]
            if covers(room.free | room.shared, with_it):
                yield from self._seatings(nodes, near, (*seats, seat), with_it)

    def _seats(
        self, pool: PoolDemand, stated: PoolDemand, nodes: tuple[int, ...], usable: int
    ) -> Iterator[PoolPlacement]:
        machine, cpus = self._machine, eligible(self._machine, pool)
        spans = not pool.same_cache and len(nodes) > 1 and (pool.type == "shared" or too_large(machine, stated))
        least = 1 if spans else pool.cpus // pool.spread
        places: dict[int, list[int]] = {}
        for node in nodes:
            masks = (mask & cpus for mask in (machine.caches[node] if pool.same_cache else (machine.nodes[node],)))
            if enough := [mask for mask in masks if (mask & usable).bit_count() >= least]:
                places[node] = sorted(enough, key=lambda mask: (mask & usable).bit_count())
        order = sorted(places, key=lambda node: -(places[node][-1] & usable).bit_count()) if spans else list(places)
        for size in range(1, len(order) + 1) if spans else (pool.spread,):
            if sum(sorted((places[node][-1] & usable).bit_count() for node in order)[-size:]) >= pool.cpus:
                for chosen in combinations(order, size):
                    yield from (PoolPlacement(chosen, masks) for masks in product(*(places[node] for node in chosen)))

    def _completed(
        self, nodes: tuple[int, ...], seats: Sequence[PoolPlacement], shares: tuple[DeviceShare, ...]
    ) -> Assignment | None:
        room, demand = self._room, self._demand
        seated = list(zip(demand.pools, seats, strict=True))
        home = _nodes_of(seated, "exclusive") or _nodes_of(seated, "shared") or {share.node for share in shares}
        if not home and len(nodes) > 1 and demand.policy == "bound" and not fits_no_node(self._machine, demand):
            return None
        if (memory := place_memory(room, demand, home or set(nodes))) is None:
            return None
        shared = [(union(seat.masks) & self._machine.sharable, p.cpus) for p, seat in seated if p.type == "shared"]
        exclusive = [(pool, seat) for pool, seat in seated if pool.type == "exclusive"]
        if (pinned := self._pinned(exclusive, [], [*self._owed, *shared])) is None:
            return None
        left = room.shared & ~union(pinned.values())

        def grant(pool: PoolDemand, seat: PoolPlacement) -> PoolCpus:
            if pool.type == "shared":
                return PoolCpus(pool.name, pool.type, pool.amount, union(seat.masks) & left, union(seat.masks))
            return PoolCpus(pool.name, pool.type, pool.amount, pinned.get(pool.name, self._machine.reserved))

        local = mask_of(node for node in home if self._machine.has_memory(node)) if demand.pools else 0
        return Assignment(tuple(grant(*pair) for pair in seated), memory, local, shares)

    def _pinned(
        self,
        seated: Sequence[tuple[PoolDemand, PoolPlacement]],
        parts: list[tuple[str, CpuRequirement]],
        owed: Sequence[SharedCpuDemand],
    ) -> dict[str, int] | None:
        """Each exclusive pool's CPUs, by the first division of the pools over their nodes that works."""
        room = self._room
        if not seated:
            parts = sorted(parts, key=lambda named: not named[1].whole)
            if (found := pin(room, [part for _, part in parts], owed, self._taste, self._effort)) is None:
                return None
            pinned: dict[str, int] = {}
            for (name, _), cpus in zip(parts, found, strict=True):
                pinned[name] = pinned.get(name, 0) | cpus
            return pinned
        pool, seat = seated[0]
        most = [(mask & (room.in_whole_cores if pool.whole else room.free)).bit_count() for mask in seat.masks]
        if pool.spread > 1:
            most = [min(free, -(-pool.cpus // pool.spread)) for free in most]
        for counts in splits(pool.cpus, most, pool.cpus // pool.spread if pool.spread > 1 else 1):
            self._effort.spend()
            own = [(pool.name, CpuRequirement(*place, pool.whole)) for place in zip(seat.masks, counts, strict=True)]
            if (later := self._pinned(seated[1:], [*parts, *own], owed)) is not None:
                return later
        return None


def _nodes_of(seated: Sequence[tuple[PoolDemand, PoolPlacement]], kind: str) -> set[int]:
    return {node for pool, seat in seated if pool.type == kind for node in seat.nodes}
