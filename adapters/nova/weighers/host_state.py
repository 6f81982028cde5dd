"""Weighers that each read one value that a Nova compute node reports."""

import numpy as np

from shardsched.adapters.nova.mirror.node_attributes import FREE_PCI_DEVICES
from shardsched.engine import HostTable, Vector, Weigher
from shardsched.engine.table.host_attributes import hypervisor_version
from shardsched.model.plugins import Option
from shardsched.model.requests.request import Request

# PCIWeigher subtracts a host's free PCI devices from this number, so that a host with fewer of them scores higher.
_MAX_DEVICES = 100


class NovaWeigher(Weigher):
    """The base class of weighers that apply only to requests from Nova."""

    def applies(self, request: Request) -> bool:
        return request.is_from_adapter


class IoOpsWeigher(NovaWeigher):
    """Weighs hosts by the number of builds, moves and snapshots in progress."""

    multiplier_option = "io_ops_weight_multiplier"
    options = (Option(multiplier_option, float, -1.0, "The weight of I/O load. Negative values avoid busy hosts."),)
    minval = 0.0

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        return hosts.gauge("num_io_ops")


class BuildFailureWeigher(NovaWeigher):
    """Penalises a host for each build that has failed on it since its last successful build."""

    multiplier_option = "build_failure_weight_multiplier"
    options = (Option(multiplier_option, float, 1_000_000.0, "How much recent failed builds count against a host."),)

    def multiplier(self, hosts: HostTable) -> float | Vector:
        return -super().multiplier(hosts)

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        return hosts.gauge("failed_builds")


class HypervisorVersionWeigher(NovaWeigher):
    multiplier_option = "hypervisor_version_weight_multiplier"
    options = (Option(multiplier_option, float, 1.0, "How much a newer hypervisor counts."),)

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        return hosts.column(HypervisorVersionWeigher, hypervisor_version)


class PCIWeigher(NovaWeigher):
    """Prefers the hosts with the fewest free PCI devices, to keep devices free for the requests that need them."""

    multiplier_option = "pci_weight_multiplier"
    options = (Option(multiplier_option, float, 1.0, "How strongly instances avoid hosts with free PCI devices.", 0),)

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        return np.maximum(_MAX_DEVICES - hosts.gauge(FREE_PCI_DEVICES), 1)
