"""The figures that a mirrored node reports, brought up to date with the claims that it has not heard of yet."""

from collections.abc import Mapping
from typing import Final

from shardsched.model.fleet import NodeUsage

_INSTANCES: Final = "instances"
_COUNTED: Final = "counted:"

# For each gauge that a claim moves: which part of the use moves it, and by how much a unit.
_MOVED_BY: Final = {
    "free_ram_mb": ("MEMORY_MB", -1),
    "free_disk_mb": ("DISK_GB", -1024),
    "free_vcpus": ("VCPU", -1),
    "vcpus_used": ("VCPU", 1),
    "num_instances": (_INSTANCES, 1),
    "num_io_ops": (_INSTANCES, 1),
}
_OTHERS: Final = ("disk_mb_used", "failed_builds", "io_workload")
_TALLIES: Final = ("num_proj_", "num_vm_", "num_task_", "num_os_type_")


def is_gauge(name: str) -> bool:
    """Whether a figure of this name changes with a node's use."""
    return name in _MOVED_BY or name in _OTHERS or name.startswith(_TALLIES)


def counted(used: Mapping[str, int], consumers: int) -> dict[str, float]:
    """The gauges that say how much of a node's use its other gauges cover."""
    amounts = {**used, _INSTANCES: consumers}
    return {_COUNTED + part: amounts[part] for part, _ in _MOVED_BY.values() if amounts.get(part)}


def moves_with_claims(name: str) -> bool:
    return name in _MOVED_BY


def reported_free(usage: NodeUsage, resource_class: str) -> float | None:
    """What the node says that it has free, in the class's own unit."""
    for name, (part, step) in _MOVED_BY.items():
        if part == resource_class and step < 0 and (value := reading(usage, name)) is not None:
            return value / -step
    return None


def instances(usage: NodeUsage) -> float:
    reported = reading(usage, "num_instances") if usage.gauges else None
    return usage.instances if reported is None else reported


def reading(usage: NodeUsage, name: str) -> float | None:
    """None if the node does not report it."""
    value = usage.gauges.get(name)
    if value is None or name not in _MOVED_BY:
        return value
    part, step = _MOVED_BY[name]
    now = usage.instances if part == _INSTANCES else usage.used.get(part, 0)
    return value + step * (now - usage.gauges.get(_COUNTED + part, 0))
