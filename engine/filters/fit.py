"""Whether an instance's resources fit."""

from collections.abc import Sequence

import numpy as np

from shardsched.engine.framework.plugins import Filter
from shardsched.engine.table.columns import Mask, Vector, read_only
from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import suggestion
from shardsched.model.fleet import Node
from shardsched.model.plugins import Rules
from shardsched.model.request import Request


class _ResourceFilter(Filter):
    binds_forced = True

    def __init__(self, rules: Rules, resource_class: str, amount: int) -> None:
        super().__init__(rules)
        self.resource_class = resource_class
        self.amount = amount

    @property
    def name(self) -> str:
        return self.resource_class


class UnitAllowed(_ResourceFilter):
    """The node has the class, and lets one instance take that much of it."""

    reads_use = False
    binds_shrink = True

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.from_facts((UnitAllowed, self.resource_class, self.amount), lambda: self._allowed(hosts))

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        largest = int(self._bound(hosts, "largest")[left].max())
        if not largest:
            known = {name for node in hosts.nodes for name in node.resources}
            hint = "" if self.resource_class in known else suggestion(self.resource_class, known)
            return f"none has any {self.name}{hint}"
        if largest < self.amount:
            return f"none lets one instance take {self.amount} {self.name}; the most is {largest}"
        return f"{self.amount} {self.name} breaks the min_unit, max_unit or step_size of each"

    def _allowed(self, hosts: HostTable) -> Mask:
        allowed = (self._bound(hosts, "min_unit") <= self.amount) & (self.amount <= self._bound(hosts, "largest"))
        steps = self._bound(hosts, "step_size")
        stepped = steps > 1
        if stepped.any():
            allowed[stepped] &= self.amount % steps[stepped] == 0
        return read_only(allowed)

    def _bound(self, hosts: HostTable, field: str) -> Vector:
        resource_class = self.resource_class

        def read(node: Node) -> float:
            return getattr(node.resources.get(resource_class), field, 0)

        return hosts.column((UnitAllowed, resource_class, field), read)


class EnoughFree(_ResourceFilter):
    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.has_free(self.resource_class, self.amount)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        most = max(0, int(hosts.free(self.resource_class)[left].max()))
        held = sum(hosts.held(row).get(self.resource_class, 0) for row in np.flatnonzero(left & hosts.holding).tolist())
        aside = f", since {held} are held for queued requests" if held else ""
        return f"none has {self.amount} {self.name} free; the most is {most}{aside}"


class NotOverfull(Filter):
    name = "overfull"

    def applies(self, request: Request) -> bool:
        return request.terms is None

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.within_capacity

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return "each already holds more of some resource than it has"


def room_for(hosts: HostTable, request: Request, instance_limits: Sequence[Vector]) -> Vector:
    """How many of the request's instances each node has room for."""
    bounds = [hosts.free(name) // amount for name, amount in request.resources.items() if amount]
    bounds += [limit - hosts.instances for limit in instance_limits]
    room: Vector = np.maximum(np.min(bounds or [np.full(len(hosts), np.inf)], axis=0), 0)
    return room


class RoomTogether(Filter):
    """For the first instance of an affinity request: a host is no use unless the others can follow."""

    name = "group"

    def __init__(self, rules: Rules, instance_limits: Sequence[Vector]) -> None:
        super().__init__(rules)
        self._instance_limits = instance_limits

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return self._room(hosts, request) >= len(request.instances)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        most = int(self._room(hosts, request)[left].max())
        return f"affinity needs all {len(request.instances)} instances on one host, and the most that fit is {most}"

    def _room(self, hosts: HostTable, request: Request) -> Vector:
        room = hosts.sum_by_host(room_for(hosts, request, self._instance_limits))
        if request.group and request.group.host_limit:
            room = np.minimum(room, request.group.host_limit - hosts.members(request))
        return room
