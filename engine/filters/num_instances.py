"""Filters that limit the number of instances on a host."""

from shardsched.engine.columns import Mask, Vector
from shardsched.engine.plugins.base import Filter
from shardsched.engine.table.aggregate_metadata import smallest_number
from shardsched.engine.table.host_table import HostTable
from shardsched.model.plugins import Option
from shardsched.model.requests.request import Request
from shardsched.model.text.phrases import plural

_LIMIT_HELP = "The most instances that the NumInstances filters allow on a host."
_LIMIT = Option("max_instances_per_host", int, 50, _LIMIT_HELP, 1)


class NumInstancesFilter(Filter):
    """Passes the hosts that have fewer than `max_instances_per_host` instances."""

    options = (_LIMIT,)
    is_count_based = True

    def instance_limit(self, hosts: HostTable) -> Vector:
        limit = self.settings[_LIMIT.name]
        return hosts.by_metadata((NumInstancesFilter, limit), lambda _: limit)

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.instances < self.instance_limit(hosts)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        """Say why the hosts in `left`, which passed the earlier filters, all fail."""
        limits = self.instance_limit(hosts)[left]
        amount = f"{limits.min():.0f}" + (f" to {limits.max():.0f}" if limits.max() > limits.min() else "")
        return f"each already holds its {_LIMIT.name} of {amount}"

    def reason_for_host(self, hosts: HostTable, request: Request, row: int) -> str:
        count, limit = int(hosts.instances[row]), self.instance_limit(hosts)[row]
        return f"it holds {plural(count, 'instance')}, and its {_LIMIT.name} is {limit:.0f}"


class AggregateNumInstancesFilter(NumInstancesFilter):
    """Like NumInstancesFilter, but a `max_instances_per_host` key on the host's aggregates overrides the option."""

    def instance_limit(self, hosts: HostTable) -> Vector:
        return smallest_number(hosts, _LIMIT.name, self.settings[_LIMIT.name], int)
