"""Adjusts a node's gauges for the claims that were made or released since the node's last report.

A gauge is a usage figure that nova-compute reports, such as free_ram_mb.

A report is stored with a baseline: the claimed usage that its gauges already include. A gauge's adjusted value is its
reported value, corrected by the difference between the usage that is claimed now and that baseline.
"""

from collections.abc import Mapping
from typing import Final

from shardsched.model.hosts.fleet import NodeUsage

_INSTANCES: Final = "instances"  # Stands in for a resource class in the gauges that count instances.
_BASELINE_PREFIX: Final = "counted:"  # The baseline is stored with the gauges, under keys with this prefix.

# For each gauge that a claim changes: the gauge's resource class, and how much the gauge changes per unit claimed.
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
    """Return the baseline to store with a report. `used` and `consumers` are the usage that the report includes."""
    amounts = {**used, _INSTANCES: consumers}
    return {
        _BASELINE_PREFIX + tracked_class: amounts[tracked_class]
        for tracked_class, _ in CHANGED_BY_CLAIMS.values()
        if amounts.get(tracked_class)
    }


def reported_free(usage: NodeUsage, resource_class: str) -> float | None:
    """Return the free amount that the node reports, in the resource class's own unit."""
    for name, (tracked_class, change_per_unit) in CHANGED_BY_CLAIMS.items():
        is_free_amount = tracked_class == resource_class and change_per_unit < 0
        if is_free_amount and (value := adjusted_value(usage, name)) is not None:
            return value / -change_per_unit
    return None


def instance_count(usage: NodeUsage) -> float:
    reported = adjusted_value(usage, "num_instances") if usage.gauges else None
    return usage.instances if reported is None else reported


def adjusted_value(usage: NodeUsage, name: str) -> float | None:
    """Return a gauge's adjusted value, or None if the node does not report it."""
    value = usage.gauges.get(name)
    if value is None or name not in CHANGED_BY_CLAIMS:
        return value
    tracked_class, change_per_unit = CHANGED_BY_CLAIMS[name]
    current = usage.instances if tracked_class == _INSTANCES else usage.used.get(tracked_class, 0)
    return value + change_per_unit * (current - usage.gauges.get(_BASELINE_PREFIX + tracked_class, 0))
