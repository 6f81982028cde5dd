"""Assigns exact CPUs, memory and devices on the chosen host, leaving as much as possible for later requests."""

from collections.abc import Sequence

import msgspec

from shardsched.engine.framework.resize import assignment_of
from shardsched.engine.numa.cpus import TieBreaks
from shardsched.engine.numa.demand import NumaDemand
from shardsched.engine.numa.guest.in_flight import PendingGuests, with_providers
from shardsched.engine.numa.host_state import HostNumaState, free_amounts, numa_state_of
from shardsched.engine.numa.layouts import best_layouts
from shardsched.engine.numa.request_mix import request_type_of
from shardsched.engine.table.host_table import HostTable
from shardsched.model.fleet import Selection
from shardsched.model.numa.assignment import Assignment
from shardsched.model.numa.guest import Guest, as_text
from shardsched.model.numa.topology import PoolSizes
from shardsched.model.request import Request


class NumaFitter:
    """Makes assignments for one shape of request.

    With `limited`, a guest's cells are subject to the host's allocation ratios.
    """

    def __init__(self, hosts: HostTable, request: Request, sizes: PoolSizes | None, *, limited: bool) -> None:
        self._hosts, self._sizes, self._resources = hosts, sizes, request.resources
        self.request_type = request_type_of(request)
        guest = request.overrides.guest
        self._guest = guest and msgspec.structs.replace(guest, limited=limited)

    def assign(self, selection: Selection, request: Request) -> Selection:
        """Return the selection with its assignment. The node must have passed the filters."""
        if self._guest:
            return self._with_guest(selection, self._guest, request)
        if (node := selection.node).topology is None:
            return selection
        row, demand, change = self._hosts.row_of(node), self.request_type.demand, request.change
        state = demand and numa_state_of(node, self._hosts.usage(row), self._sizes)
        current = assignment_of(change) if change and change.node == node.id else None
        assignment = self._best_assignment(row, state, demand, current) if state and demand else None
        return msgspec.structs.replace(selection, assignment=assignment, pool_sizes=self._sizes)

    def update_shared_cpus(self, selections: Sequence[Selection]) -> Sequence[Selection]:
        """Update the shared pools of a request's earlier instances, whose CPUs later ones may have pinned."""
        if len(selections) == 1 or self.request_type.demand is None:
            return selections
        return [self._with_shared_set(selection) for selection in selections]

    def _with_guest(self, selection: Selection, guest: Guest, request: Request) -> Selection:
        pending = PendingGuests.of(self._hosts.usage(self._hosts.row_of(selection.node)))
        if provider_devices := request.overrides.provider_devices:
            guest = with_providers(pending, guest, provider_devices.get(selection.node.uuid, ()))
        return msgspec.structs.replace(selection, assignment=Assignment(guest=as_text(guest)), guest_state=pending)

    def _with_shared_set(self, selection: Selection) -> Selection:
        state = numa_state_of(selection.node, self._hosts.usage(self._hosts.row_of(selection.node)), self._sizes)
        return msgspec.structs.replace(
            selection, assignment=state and selection.assignment and selection.assignment.with_shared_cpus(state.shared)
        )

    def _best_assignment(
        self, row: int, state: HostNumaState, demand: NumaDemand, current: Assignment | None
    ) -> Assignment:
        outlook = self._hosts.mix.snapshot
        tie_breaks = TieBreaks(current, outlook.scarce_cpus(state.masks))
        candidates = best_layouts(state, demand, tie_breaks)
        if len(candidates) == 1:
            return candidates[0].assignment
        free = free_amounts(self._hosts.nodes[row], self._hosts.usage(row))
        left = outlook.amounts([{name: amount - self._resources.get(name, 0) for name, amount in free.items()}])
        return candidates[
            int(outlook.usable_capacity([candidate.after for candidate in candidates], left).round(9).argmax())
        ].assignment
