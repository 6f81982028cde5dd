"""Measured use of CPU and memory ("load"): the samples that are reported, and the averages that are stored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from shardsched.model.input_struct import InputStruct
from shardsched.model.resources import Resource


@dataclass(frozen=True)
class HostLoadSettings:
    """The options of `[load]`. The default queries suit node_exporter and inovex's libvirt exporter."""

    max_age: float = 300.0
    warm_up: float = 300.0
    window: float = 3600.0
    prometheus_url: str | None = field(default=None, repr=False)
    prometheus_ca_file: str | None = None
    interval: float = 60.0
    host_cpu_query: str = (
        'sum by (instance) (avg without (job) (rate(node_cpu_seconds_total{mode!~"idle|iowait"}[3m])))'
        " * on (instance) group_left (nodename) group by (instance, nodename) (node_uname_info)"
    )
    # The kernel never counts huge pages as available memory, so free huge pages would look used. The query subtracts
    # them.
    host_memory_query: str = (
        "max by (instance) (node_memory_MemTotal_bytes - node_memory_MemAvailable_bytes"
        " - (node_memory_HugePages_Free * node_memory_Hugepagesize_bytes or 0 * node_memory_MemTotal_bytes))"
        " * on (instance) group_left (nodename) group by (instance, nodename) (node_uname_info)"
    )
    instance_cpu_query: str = (
        "max by (instance_id) (rate(libvirt_domain_info_cpu_time_seconds_total[3m])"
        " * on (job, instance, domain) group_left (instance_id) libvirt_domain_openstack_info)"
    )
    instance_memory_query: str = (
        "max by (instance_id) (libvirt_domain_memory_stats_rss_bytes"
        " * on (job, instance, domain) group_left (instance_id) libvirt_domain_openstack_info)"
    )


class InstanceSample(InputStruct, frozen=True):
    cpus: float | None = None
    memory_mb: float | None = None


class HostSample(InputStruct, frozen=True):
    """One measurement of a whole host, including its instances. `cpus` is the number of CPUs that are busy."""

    host: str
    cpus: float
    memory_mb: float
    instances: dict[str, InstanceSample] = {}


class Load(NamedTuple):
    """A number of busy CPUs and an amount of memory in use."""

    cpus: float = 0.0
    memory_mb: float = 0.0

    @classmethod
    def allocated(cls, amounts: Mapping[str, int]) -> "Load":
        """Return the load that instances would cause if they used these allocated amounts in full."""
        return cls(amounts.get("VCPU", 0) + amounts.get("PCPU", 0), amounts.get("MEMORY_MB", 0))

    @classmethod
    def physical(cls, resources: Mapping[str, Resource]) -> "Load":
        """Return a node's size without overcommit. It includes reserved amounts, as a sample covers the whole host."""
        return cls.allocated({name: resource.total for name, resource in resources.items()})

    @classmethod
    def allocatable(cls, resources: Mapping[str, Resource]) -> "Load":
        return cls.allocated({name: resource.capacity for name, resource in resources.items()})


class SmoothedUse(NamedTuple):
    """The latest sample of a host or an instance, with exponential moving averages."""

    latest: Load
    mean: Load
    cpu_variance: float = 0.0


class NodeLoad(msgspec.Struct, frozen=True):
    """A node's load as workers read it. This is stored as JSON, so the field names must not change."""

    total: SmoothedUse
    # The CPUs and memory that are allocated to the measured instances. An instance counts as measured once it has been
    # on the node long enough for its load to show in the samples.
    measured_allocations: Load


class InstanceLoad(NamedTuple):
    """One instance's smoothed load. The instance has "warmed up" on its node once `warm_at` has passed."""

    warm_at: float  # The time from which the samples show the instance's whole load on this node.
    smoothed: SmoothedUse


class LoadHistory(msgspec.Struct, frozen=True):
    """The details that a NodeLoad leaves out. They are needed to update the averages and to rebalance by load.

    This is stored as JSON, so the field names must not change.
    """

    since: float  # The time of the node's first sample.
    instances: dict[str, InstanceLoad]
    other: Load  # The smoothed use that belongs to no instance.
    # Recent departures of instances from the node. Each entry has the time of the first sample after a departure, and
    # the number of CPUs that the departed instances had kept busy.
    departures: list[tuple[float, float]]


class LoadRecord(NamedTuple):
    """Everything that the database stores about one node's load. The record is stale after `expires_at`."""

    measured_at: float
    expires_at: float
    load: NodeLoad
    history: LoadHistory
