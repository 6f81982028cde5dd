"""Whether an instance fits a host's CPUs, memory nodes and devices, and not only its totals."""

import functools
import math
from collections.abc import Hashable

from shardsched.engine.framework.plugins import Filter
from shardsched.engine.numa.demand import NumaDemand, demand_of
from shardsched.engine.numa.layouts import fits
from shardsched.engine.numa.reasons import shortage
from shardsched.engine.table.columns import Mask, Vector
from shardsched.engine.table.host_table import HostTable
from shardsched.engine.table.state_cache import StateCache
from shardsched.model.fleet import Node, NodeUsage
from shardsched.model.numa.host_state import HostNumaState, huge_kb, numa_state_of, ordinary_memory_free
from shardsched.model.numa.topology import MEMORY, VCPU, PoolSizes
from shardsched.model.plugins import Rules
from shardsched.model.request import Request

_HOSTS_NAMED = 2


def part_steps(request: Request, rules: Rules, hosts: HostTable) -> list[Filter]:
    """A plain request has none in a shard where no host reports a topology."""
    demand = demand_of(request)
    steps: list[Filter] = [NotHeld(rules), PartsFit(rules, demand)] if demand else []
    if hosts.from_facts(part_steps, lambda: any(node.topology for node in hosts.nodes)):
        steps += [] if demand else [InSharedSet(rules)]
        steps.append(InOrdinaryPages(rules))
    return steps


def rooms(hosts: HostTable, sizes: PoolSizes | None) -> StateCache[HostNumaState | None]:
    def describe(node: Node, usage: NodeUsage) -> tuple[Hashable, HostNumaState | None]:
        room = numa_state_of(node, usage, sizes)
        return room and room.likeness, room

    return hosts.alike((rooms, sizes), describe)


def could_ever_fit(hosts: HostTable, demand: NumaDemand, sizes: PoolSizes | None) -> Mask:
    """The nodes whose parts would do if they held nothing."""
    would_do = functools.cache(lambda room: room is not None and fits(room, demand))
    return hosts.where((could_ever_fit, demand, sizes), lambda node: would_do(numa_state_of(node, NodeUsage(), sizes)))


class NotHeld(Filter):
    """Held room is counted in amounts, which would not keep a queued request's CPUs or devices for it."""

    name = "held"

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return ~hosts.holding

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return "each is held for a queued request"


class _PartFilter(Filter):
    name = "topology"

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self._sizes = rules.pool_sizes

    def _room(self, hosts: HostTable, row: int) -> HostNumaState | None:
        return numa_state_of(hosts.nodes[row], hosts.usage(row), self._sizes)


class PartsFit(_PartFilter):
    binds_shrink = True

    def __init__(self, rules: Rules, demand: NumaDemand) -> None:
        super().__init__(rules)
        self._demand = demand

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        demand = self._demand
        verdicts = rooms(hosts, self._sizes).answers(
            (fits, demand), lambda some: [room is not None and fits(room, demand) for room in some]
        )
        return verdicts > 0

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        """Tells of the hosts that come nearest, which are taken to be those with the most free."""

        def plenty(room: HostNumaState | None) -> float:
            if room is None:
                return -1
            return sum(room.devices.values()) if self._demand.devices else room.spare_cpus

        free = rooms(hosts, self._sizes).answers((PartsFit, bool(self._demand.devices)), lambda it: [*map(plenty, it)])
        rows = left.nonzero()[0]
        nearest = rows[(-free[rows]).argsort(kind="stable")[:_HOSTS_NAMED]].tolist()
        told = [f"{hosts.nodes[row].host} {shortage(self._room(hosts, row), self._demand)}" for row in nearest]
        return "; ".join(told)


class InSharedSet(_PartFilter):
    """Plain VCPU runs on the CPUs that are neither reserved nor pinned."""

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return self._free(hosts) >= request.resources.get(VCPU, 0)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        row = _roomiest(self._free(hosts), left)
        room, host = self._room(hosts, row), hosts.nodes[row].host
        if room is None or room.breaches:
            return f"{host} {shortage(room, NumaDemand())}"
        wanted, shared = request.resources.get(VCPU, 0), room.shared.bit_count()
        return (
            f"none has {wanted} VCPU free in its shared set; the most is {room.plain_free}, on {host}'s {shared} CPUs"
        )

    def _free(self, hosts: HostTable) -> Vector:
        sizes = self._sizes

        def read(node: Node, usage: NodeUsage) -> float:
            if (room := numa_state_of(node, usage, sizes)) is None:
                return math.inf
            return -1 if room.breaches else room.plain_free

        return hosts.by_state((InSharedSet, sizes), read)


class InOrdinaryPages(_PartFilter):
    binds_shrink = True

    def applies(self, request: Request) -> bool:
        return request.wants_parts or not (request.change and request.change.shrinks)

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return self._free(hosts) >= _ordinary(request)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        most = max(0, int(self._free(hosts)[left].max()))
        return f"none has {math.ceil(_ordinary(request))} {MEMORY} free outside its huge pages; the most is {most}"

    def _free(self, hosts: HostTable) -> Vector:
        return hosts.by_state(InOrdinaryPages, ordinary_memory_free)


def _ordinary(request: Request) -> float:
    return request.resources.get(MEMORY, 0) - huge_kb(request) / 1024


def _roomiest(free: Vector, left: Mask) -> int:
    rows = left.nonzero()[0]
    return int(rows[free[rows].argmax()])
