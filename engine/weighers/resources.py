"""Weighers of a host's free resources. A positive multiplier spreads instances, and a negative one stacks them."""

from shardsched.engine.columns import Vector
from shardsched.engine.plugins.base import Weigher
from shardsched.engine.table.host_table import HostTable
from shardsched.model.plugins import Option
from shardsched.model.requests.request import Request
from shardsched.model.resources import Resource


class RAMWeigher(Weigher):
    """Weighs hosts by free MEMORY_MB, without overcommit."""

    multiplier_option = "ram_weight_multiplier"
    options = (Option(multiplier_option, float, 1.0, "Weight of free memory. A negative value stacks instances."),)
    minval = 0.0

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        # With `reported`, a node that is mirrored from Nova is weighed by the free amount that nova-compute reports.
        return hosts.free("MEMORY_MB", _physical_capacity, reported=True)


class CPUWeigher(Weigher):
    """Weighs hosts by free VCPU, with overcommit."""

    multiplier_option = "cpu_weight_multiplier"
    options = (Option(multiplier_option, float, 1.0, "Weight of free VCPU. A negative value stacks instances."),)
    minval = 0.0

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        return hosts.free("VCPU", _overcommitted_capacity, reported=True)


class DiskWeigher(Weigher):
    """Weighs hosts by free DISK_GB, without overcommit."""

    multiplier_option = "disk_weight_multiplier"
    options = (Option(multiplier_option, float, 1.0, "Weight of free disk. A negative value stacks instances."),)
    minval = 0.0

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        return hosts.free("DISK_GB", _physical_capacity, reported=True)


def _physical_capacity(resource: Resource) -> float:
    return resource.total - resource.reserved


def _overcommitted_capacity(resource: Resource) -> float:
    # Nova's weigher subtracts reserved CPUs after applying the ratio, whereas `Resource.capacity` subtracts them first.
    return resource.total * resource.allocation_ratio - resource.reserved
