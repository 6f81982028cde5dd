"""Assigns exact CPUs, memory, devices and providers on the chosen host, leaving the most room for later requests."""

from msgspec.structs import replace

from shardsched.engine.framework.resize import assignment_of
from shardsched.engine.numa.cpus import TieBreaks
from shardsched.engine.numa.demand import NumaDemand
from shardsched.engine.numa.guest.in_flight import ReportWithInFlightGuests
from shardsched.engine.numa.host_state import HostNumaState, free_amounts, numa_state_of
from shardsched.engine.numa.layouts import best_layouts
from shardsched.engine.numa.request_mix import request_type_of
from shardsched.engine.providers.fit import ProviderFit
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts.plan import Selection
from shardsched.model.numa.assignment import Assignment
from shardsched.model.numa.guest import as_text
from shardsched.model.numa.topology import PoolSizes
from shardsched.model.requests.request import Request


class NumaFitter:
    """Makes the assignments for all requests that have the same `Request.shape`.

    A "guest" is an instance from Nova, described by its NUMA and PCI needs. If `applies_allocation_ratios` is
    true, the host's CPU and RAM allocation ratios limit how much a guest may take from each NUMA cell. `pool_sizes`
    says how many CPUs of each host are for exclusive use, and how many are for shared use.
    """

    def __init__(
        self, hosts: HostTable, request: Request, pool_sizes: PoolSizes | None, *, applies_allocation_ratios: bool
    ) -> None:
        self._hosts, self._pool_sizes, self._resources = hosts, pool_sizes, request.resources
        self.request_type = request_type_of(request)
        guest = request.overrides.guest
        self._guest = guest and replace(guest, applies_allocation_ratios=applies_allocation_ratios)

    def assign(self, selection: Selection, request: Request) -> Selection:
        """Return the selection with its assignment. The node must have passed the filters."""
        if self._guest or request.overrides.provider_queries:
            return self._assign_providers_and_guest(selection, request)
        if (node := selection.node).topology is None:
            return selection
        row = self._hosts.row_of(node)
        demand, change = self.request_type.demand, request.change
        state = demand and numa_state_of(node, self._hosts.usage(row), self._pool_sizes)
        current = assignment_of(change) if change and change.node_id == node.id else None
        assignment = self._choose_layout(row, state, demand, current) if state and demand else None
        return replace(selection, assignment=assignment, pool_sizes=self._pool_sizes)

    def update_shared_cpus(self, selections: list[Selection]) -> list[Selection]:
        """Recompute each instance's shared CPUs, because later instances of the request may have pinned some."""
        if len(selections) == 1 or self.request_type.demand is None:
            return selections
        return [self._with_shared_cpus(selection) for selection in selections]

    def allocate_on_alternates(self, selections: tuple[Selection, ...], request: Request) -> tuple[Selection, ...]:
        """Add an allocation request for each alternate host. Nova's conductor needs it to claim that host."""
        if not request.overrides.provider_queries:
            return selections
        # The alternates passed the filters before the last instance took its amounts from the sharing providers, so
        # those amounts must count as free here.
        last_assignment = selections[-1].assignment or Assignment()
        provider_fit = ProviderFit(self._hosts, request, released=last_assignment.on_sharing)
        nodes = {node.id: node for selection in selections for node in selection.alternates}
        allocation_by_node = {
            node_id: provider_fit.choose(self._hosts.row_of(node), self._guest)[0] for node_id, node in nodes.items()
        }

        def with_alternates(selection: Selection) -> Selection:
            assignment = selection.assignment or Assignment()
            allocations = (*assignment.allocations, *(allocation_by_node[node.id] for node in selection.alternates))
            return replace(selection, assignment=replace(assignment, allocations=allocations))

        return tuple(map(with_alternates, selections))

    def _assign_providers_and_guest(self, selection: Selection, request: Request) -> Selection:
        """Choose the providers and record the guest. nova-compute chooses the CPUs and devices within them."""
        row, guest, assignment = self._hosts.row_of(selection.node), self._guest, Assignment()
        if request.overrides.provider_queries:
            allocation, query, devices = ProviderFit(self._hosts, request).choose(row, guest)
            assignment = Assignment.of_allocation(allocation, selection.node.child_uuids, query.root_classes)
            guest = guest and replace(guest, providers=devices)
        if guest is None:
            return replace(selection, assignment=assignment)
        host_state = ReportWithInFlightGuests.of(self._hosts.usage(row))
        return replace(selection, assignment=replace(assignment, guest=as_text(guest)), host_state=host_state)

    def _with_shared_cpus(self, selection: Selection) -> Selection:
        state = numa_state_of(selection.node, self._hosts.usage(self._hosts.row_of(selection.node)), self._pool_sizes)
        assignment = state and selection.assignment and selection.assignment.with_shared_cpus(state.shared_cpus)
        return replace(selection, assignment=assignment)

    def _choose_layout(
        self, row: int, state: HostNumaState, demand: NumaDemand, current: Assignment | None
    ) -> Assignment:
        """Return the layout that leaves the most capacity usable by the shard's typical requests."""
        request_mix = self._hosts.request_mix.snapshot
        candidates = best_layouts(state, demand, TieBreaks(current, request_mix.scarce_cpus(state.masks)))
        if len(candidates) == 1:
            return candidates[0].assignment
        free = free_amounts(self._hosts.nodes[row], self._hosts.usage(row))
        free_after = {name: amount - self._resources.get(name, 0) for name, amount in free.items()}
        states_after = [candidate.state_after for candidate in candidates]
        usable = request_mix.usable_capacity(states_after, request_mix.amounts([free_after]))
        # Rounding keeps floating-point error from deciding between equal layouts.
        return candidates[int(usable.round(9).argmax())].assignment
