"""Turning the chosen host into a pick, with the layout that leaves the most that is useful."""

from collections.abc import Sequence

import msgspec

from shardsched.engine.framework.resize import assignment_of
from shardsched.engine.numa.cpus import TieBreaks
from shardsched.engine.numa.demand import NumaDemand
from shardsched.engine.numa.guest.in_flight import PendingGuests, with_providers
from shardsched.engine.numa.layouts import outcomes
from shardsched.engine.numa.request_mix import kind_of
from shardsched.engine.table.host_table import HostTable
from shardsched.model.fleet import Selection
from shardsched.model.numa.assignment import Assignment
from shardsched.model.numa.guest import Guest, as_text
from shardsched.model.numa.host_state import HostNumaState, free_amounts, numa_state_of
from shardsched.model.numa.topology import PoolSizes
from shardsched.model.request import Request


class NumaFitter:
    """For one shape of request. `limited` says that a guest's cells are held to their host's ratios."""

    def __init__(self, hosts: HostTable, request: Request, sizes: PoolSizes | None, *, limited: bool) -> None:
        self._hosts, self._sizes, self._resources = hosts, sizes, request.resources
        self.kind = kind_of(request)
        guest = request.terms.guest if request.terms else None
        self._guest = guest and msgspec.structs.replace(guest, limited=limited)

    def fitted(self, pick: Selection, request: Request) -> Selection:
        """The node must have passed the filters."""
        if self._guest:
            return self._with_guest(pick, self._guest, request)
        if (node := pick.node).topology is None:
            return pick
        row, demand, change = self._hosts.row_of(node), self.kind.demand, request.change
        room = demand and numa_state_of(node, self._hosts.usage(row), self._sizes)
        now = assignment_of(change) if change and change.node == node.id else None
        assignment = self._best(row, room, demand, now) if room and demand else None
        return msgspec.structs.replace(pick, assignment=assignment, pool_sizes=self._sizes)

    def settled(self, picks: Sequence[Selection]) -> Sequence[Selection]:
        """Later instances of a request may have pinned CPUs that were shared when earlier ones were picked."""
        if len(picks) == 1 or self.kind.demand is None:
            return picks
        return [self._with_shared_set(pick) for pick in picks]

    def _with_guest(self, pick: Selection, guest: Guest, request: Request) -> Selection:
        prospect = PendingGuests.of(self._hosts.usage(self._hosts.row_of(pick.node)))
        if request.terms and request.terms.device_offers:
            guest = with_providers(prospect, guest, request.terms.device_offers.get(pick.node.uuid, ()))
        return msgspec.structs.replace(pick, assignment=Assignment(guest=as_text(guest)), foreseen=prospect)

    def _with_shared_set(self, pick: Selection) -> Selection:
        room = numa_state_of(pick.node, self._hosts.usage(self._hosts.row_of(pick.node)), self._sizes)
        return msgspec.structs.replace(
            pick, assignment=room and pick.assignment and pick.assignment.sharing(room.shared)
        )

    def _best(self, row: int, room: HostNumaState, demand: NumaDemand, now: Assignment | None) -> Assignment:
        outlook = self._hosts.mix.outlook
        taste = TieBreaks(now, outlook.prized(room.machine))
        ways = outcomes(room, demand, taste)
        if len(ways) == 1:
            return ways[0].assignment
        free = free_amounts(self._hosts.nodes[row], self._hosts.usage(row))
        left = outlook.amounts([{name: amount - self._resources.get(name, 0) for name, amount in free.items()}])
        return ways[int(outlook.worth([way.after for way in ways], left).round(9).argmax())].assignment
