"""Adjusts the usage figures that nova-compute reports ("gauges", such as free_ram_mb) for newer claims."""

from collections.abc import Mapping
from typing import Final

from shardsched.model.hosts.fleet import NodeUsage

_INSTANCES: Final = "instances"
_COUNTED: Final = "counted:"

# For each gauge that a claim changes: the resource class that it tracks, and its change per unit claimed.
CHANGED_BY_CLAIMS: Final = {
    "free_ram_mb": ("MEMORY_MB", -1),
    "free_disk_mb": ("DISK_GB", -1024),
    "free_vcpus": ("VCPU", -1),
    "vcpus_used": ("VCPU", 1),
    "num_instances": (_INSTANCES, 1),
    "num_io_ops": (_INSTANCES, 1),
}
_OTHER_GAUGES: Final = ("disk_mb_used", "failed_builds", "io_workload")
_COUNTER_PREFIXES: Final = ("num_proj_", "num_vm_", "num_task_", "num_os_type_")


def is_gauge(name: str) -> bool:
    """Return whether a value with this name changes with a node's usage."""
    return name in CHANGED_BY_CLAIMS or name in _OTHER_GAUGES or name.startswith(_COUNTER_PREFIXES)


def usage_baseline(used: Mapping[str, int], consumers: int) -> dict[str, float]:
    """Return baseline gauges, which record the claimed usage that the node's reported gauges already include."""
    amounts = {**used, _INSTANCES: consumers}
    return {_COUNTED + source: amounts[source] for source, _ in CHANGED_BY_CLAIMS.values() if amounts.get(source)}


def reported_free(usage: NodeUsage, resource_class: str) -> float | None:
    """Return the free amount that the node reports, in the resource class's own unit."""
    for name, (source, step) in CHANGED_BY_CLAIMS.items():
        if source == resource_class and step < 0 and (value := adjusted_value(usage, name)) is not None:
            return value / -step
    return None


def instance_count(usage: NodeUsage) -> float:
    reported = adjusted_value(usage, "num_instances") if usage.gauges else None
    return usage.instances if reported is None else reported


def adjusted_value(usage: NodeUsage, name: str) -> float | None:
    """Return a gauge's adjusted value, or None if the node does not report it."""
    value = usage.gauges.get(name)
    if value is None or name not in CHANGED_BY_CLAIMS:
        return value
    source, step = CHANGED_BY_CLAIMS[name]
    current = usage.instances if source == _INSTANCES else usage.used.get(source, 0)
    return value + step * (current - usage.gauges.get(_COUNTED + source, 0))
