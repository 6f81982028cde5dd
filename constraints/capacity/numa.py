"""Checks that a request's `cpu_pools`, `memory` and `devices` fit the host's NUMA topology.

An instance that asks for none of these is checked too. Its VCPU must fit the host's shared set (the CPUs that are
neither reserved nor pinned), and its memory must fit outside the huge pages.
"""

import math
from collections.abc import Sequence

from shardsched.constraints.base import Constraint, ProposedClaim
from shardsched.engine.columns import Mask, Vector
from shardsched.engine.numa import host_state
from shardsched.engine.numa.demand import NumaDemand, demand_of
from shardsched.engine.numa.host_state import HostNumaState, numa_state_of, selection_fits
from shardsched.engine.numa.layouts import fits
from shardsched.engine.numa.reasons import shortage
from shardsched.engine.plugins.base import Filter
from shardsched.engine.table.host_table import HostTable
from shardsched.engine.table.numa_states import numa_states
from shardsched.model.hosts.fleet import Node, NodeUsage
from shardsched.model.numa.topology import MEMORY, VCPU
from shardsched.model.plugins import Rules
from shardsched.model.requests.overrides import Waiver
from shardsched.model.requests.request import Request

_MAX_HOSTS_NAMED = 2


class NumaFit(Constraint):
    waived_by = frozenset()  # No request may skip this rule.

    def filters(self, hosts: HostTable, request: Request, rules: Rules) -> Sequence[Filter]:
        demand = demand_of(request)
        filters: list[Filter] = [NotNominated(rules), NumaAssignmentFits(rules, demand)] if demand else []
        any_host_has_topology = hosts.cached(NumaFit, lambda: any(node.topology for node in hosts.nodes))
        if any_host_has_topology:
            if not demand:
                filters.append(SharedCpusFit(rules))
            filters.append(OrdinaryMemoryFits(rules))
        return filters

    def allows(self, claim: ProposedClaim) -> bool:
        request, selection, usage = claim.request, claim.selection, claim.usage
        # A resize that shrinks the instance on its current host needs no check, unless it has a new NUMA assignment.
        if Waiver.SHRINK in request.waivers:
            return selection.assignment is None or selection_fits(selection, usage, request.resources)
        if usage.nominated and request.needs_assignment:  # `NotNominated`, below, explains why.
            return False
        # For an instance from Nova, the worker predicted nova-compute's layout from the host's NUMA report and from the
        # instances placed since that report. Both must be unchanged.
        if selection.host_state and selection.host_state != (usage.numa_report, usage.numa.guests):
            return False
        return selection.node.topology is None or selection_fits(selection, usage, request.resources)


class NotNominated(Filter):
    """Excludes hosts with a nomination, which is capacity reserved for a queued request."""

    name = "held"  # The filter's name in refusals.

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        # A nomination names no CPUs or devices, so a new assignment might take what the queued request needs.
        return ~hosts.has_nominations

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return "each is reserved for a queued request"


class _TopologyFilter(Filter):
    name = "topology"

    def __init__(self, rules: Rules) -> None:
        self._pool_sizes = rules.pool_sizes  # How many CPUs of each host are for exclusive and for shared use.

    def _state(self, hosts: HostTable, row: int) -> HostNumaState | None:
        return numa_state_of(hosts.nodes[row], hosts.usage(row), self._pool_sizes)


class NumaAssignmentFits(_TopologyFilter):
    """Passes the hosts on which the request can get an assignment: the exact CPUs, memory and devices it will use."""

    waived_by = frozenset({Waiver.FORCED_HOST, Waiver.REBUILD})

    def __init__(self, rules: Rules, demand: NumaDemand) -> None:
        super().__init__(rules)
        self._demand = demand

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        demand, states = self._demand, numa_states(hosts, self._pool_sizes)
        return states.evaluate((fits, demand), lambda distinct: [fits(state, demand) for state in distinct]) > 0

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        """Say what is missing on the remaining hosts that probably come closest to fitting.

        These are the hosts with the most free CPUs, or with the most free devices if the request needs devices.
        """

        def free_amount(state: HostNumaState | None) -> float:
            if state is None:
                return -1
            return sum(state.free_devices.values()) if self._demand.devices else state.spare_cpu_count

        cache_key = (NumaAssignmentFits, bool(self._demand.devices))
        rows = left.nonzero()[0]
        free_amounts = numa_states(hosts, self._pool_sizes).evaluate(
            cache_key, lambda states: [*map(free_amount, states)]
        )
        closest_rows = rows[(-free_amounts[rows]).argsort(kind="stable")[:_MAX_HOSTS_NAMED]].tolist()
        details = [f"{hosts.nodes[row].host} {shortage(self._state(hosts, row), self._demand)}" for row in closest_rows]
        return "; ".join(details)


class SharedCpusFit(_TopologyFilter):
    """Passes the hosts with enough VCPU on their shared CPUs, which are neither reserved nor pinned."""

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return self._free(hosts) >= request.resources.get(VCPU, 0)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        row = int(left.nonzero()[0][self._free(hosts)[left].argmax()])
        state, host = self._state(hosts, row), hosts.nodes[row].host
        if state is None or state.violations:
            return f"{host} {shortage(state, NumaDemand())}"
        requested, shared = request.resources.get(VCPU, 0), state.shared_cpus.bit_count()
        most = f"the most is {state.free_non_pool_vcpus}, on {host}, which has {shared} shared CPUs"
        return f"none has {requested} VCPU free in its shared set; {most}"

    def _free(self, hosts: HostTable) -> Vector:
        """Return the free VCPU of each shared set: infinity without a topology, or -1 if usage exceeds the topology."""
        pool_sizes = self._pool_sizes

        def read(node: Node, usage: NodeUsage) -> float:
            if (state := numa_state_of(node, usage, pool_sizes)) is None:
                return math.inf
            return -1 if state.violations else state.free_non_pool_vcpus

        return hosts.by_state((SharedCpusFit, pool_sizes), read)


class OrdinaryMemoryFits(_TopologyFilter):
    """Passes the hosts with enough memory outside their huge pages."""

    waived_by = frozenset({Waiver.FORCED_HOST, Waiver.REBUILD})

    def applies(self, request: Request) -> bool:
        return request.needs_assignment or Waiver.SHRINK not in request.waivers

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return self._free(hosts) >= _ordinary_memory_mb(request)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        most = max(0, int(self._free(hosts)[left].max()))
        requested = math.ceil(_ordinary_memory_mb(request))
        return f"none has {requested} {MEMORY} free outside its huge pages; the most is {most}"

    def _free(self, hosts: HostTable) -> Vector:
        return hosts.by_state(OrdinaryMemoryFits, host_state.ordinary_memory_free)


def _ordinary_memory_mb(request: Request) -> float:
    return request.resources.get(MEMORY, 0) - host_state.huge_kb(request) / 1024
