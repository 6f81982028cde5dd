"""Checks the request's `resources` against a host's free capacity, min_unit, max_unit and step_size."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import os_resource_classes  # type: ignore[import-untyped, unused-ignore]

from shardsched.constraints.base import Constraint, ProposedClaim
from shardsched.engine.columns import Mask
from shardsched.engine.plugins.base import Filter
from shardsched.engine.providers.reasons import describe_request_groups_asking_for
from shardsched.engine.table.host_table import HostTable
from shardsched.engine.table.unit_limits import allows_amount, unit_limit
from shardsched.model.errors import suggestion
from shardsched.model.plugins import Rules
from shardsched.model.requests.overrides import Waiver
from shardsched.model.requests.request import Request


class ResourceFit(Constraint):
    waived_by = frozenset({Waiver.REBUILD})  # Only a rebuild skips this rule.

    def filters(self, hosts: HostTable, request: Request, rules: Rules) -> Sequence[Filter]:
        filters: list[Filter] = []
        for resource_class, amount in request.resources.items():
            if amount:
                filters.append(UnitLimits(resource_class, amount))
                if not (request.change and request.change.has_enough(resource_class)):
                    filters.append(FreeCapacity(resource_class, amount))
        return filters

    def allows(self, claim: ProposedClaim) -> bool:
        # `change` describes a resize or a move. A resize in place is checked only for the resource classes that grow.
        change = claim.request.change
        for name, amount in claim.request.resources.items():
            if amount and not (change and change.has_enough(name)):
                if not (resource := claim.resources.get(name)) or not resource.allows(amount):
                    return False
                if claim.usage.used_or_nominated(name) + amount > resource.capacity:
                    return False
        return True


class _ResourceFilter(Filter):
    name = ""  # Each filter is named after its resource class.

    def __init__(self, resource_class: str, amount: int) -> None:
        self.name = self.resource_class = resource_class
        self.amount = amount

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        """Say why the hosts in `left`, which passed the earlier filters, all fail."""
        return self._describe_shortage(hosts, left) + describe_request_groups_asking_for(request, self.resource_class)

    @abstractmethod
    def _describe_shortage(self, hosts: HostTable, left: Mask) -> str: ...


class UnitLimits(_ResourceFilter):
    """Passes the nodes that have the resource class, and whose min_unit, max_unit and step_size allow the amount."""

    reads_use = False  # The filter does not read resource usage, so its result is cached.
    waived_by = frozenset()

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return allows_amount(hosts, self.resource_class, self.amount)

    def _describe_shortage(self, hosts: HostTable, left: Mask) -> str:
        largest = int(unit_limit(hosts, self.resource_class, "max_amount")[left].max())
        if not largest:
            return f"none has any {self.name} in its inventory{self._suggest_class(hosts)}"
        if largest < self.amount:
            return f"none lets one instance take {self.amount} {self.name}; the most is {largest}"
        return f"{self.amount} {self.name} breaks the min_unit, max_unit or step_size of each host"

    def reason_for_host(self, hosts: HostTable, request: Request, row: int) -> str:
        if (resource := hosts.nodes[row].resources.get(self.name)) is None:
            return f"it has no {self.name} in its inventory, and the request needs {self.amount}"
        if resource.max_amount < self.amount:
            return f"it lets one instance take at most {resource.max_amount}, and the request needs {self.amount}"
        return f"{self.amount} breaks its min_unit of {resource.min_unit} or its step_size of {resource.step_size}"

    def _suggest_class(self, hosts: HostTable) -> str:
        if self.name in os_resource_classes.STANDARDS:
            return ""
        classes = {name for node in hosts.nodes for name in node.resources}
        return "" if self.name in classes else suggestion(self.name, classes)


class FreeCapacity(_ResourceFilter):
    """Passes the nodes with enough free capacity. Capacity nominated (reserved) for queued requests counts as used."""

    is_count_based = True
    waived_by = frozenset({Waiver.SHRINK})

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.has_free(self.resource_class, self.amount)

    def _describe_shortage(self, hosts: HostTable, left: Mask) -> str:
        most = max(0, int(hosts.free(self.resource_class)[left].max()))
        rows_with_nominations = np.flatnonzero(left & hosts.has_nominations).tolist()
        nominated = sum(hosts.usage(row).nominated.get(self.resource_class, 0) for row in rows_with_nominations)
        remark = f", since {nominated} are reserved for queued requests" if nominated else ""
        return f"none has {self.amount} {self.name} free; the most is {most}{remark}"

    def reason_for_host(self, hosts: HostTable, request: Request, row: int) -> str:
        free, capacity = max(0, int(hosts.free(self.name)[row])), int(hosts.capacity_of(self.name)[row])
        nominated = hosts.usage(row).nominated.get(self.name, 0)
        remark = f"; {nominated} are reserved for queued requests" if nominated else ""
        return f"it has {free} of {capacity} free, and the request needs {self.amount}{remark}"
