"""Converts measured load into the input of levelling, which evens out the use of hosts by moving instances.

Instances may move off a measured host only if it is hot. A host is hot if its usual peak of CPU use, or its mean use of
memory, reaches the configured limit, and its latest sample is not far below that limit. The "usual peak" is the
smoothed mean plus `DEVIATIONS` standard deviations.

A host whose load is stale is left out of levelling. If its allocations were used instead, then during a monitoring
outage levelling would undo the earlier moves that were based on measured load.
"""

import math
from collections.abc import Mapping
from typing import Any, Final

from shardsched.engine.table.expected_load import DEVIATIONS, MAX_CPU, MAX_MEMORY, NEW_INSTANCE_CPU, usual_peak_cpus
from shardsched.model.hosts.load import Load, LoadRecord, SmoothedUse
from shardsched.planning.rebalance.planned_fleet import LoadReadings, PlannedFleet
from shardsched.planning.rebalance.use import Amounts, FleetUse, HostUse, allocated_use

# These names complete the sentence "which uses 95% of its ...".
_CPU: Final = "CPUs at peak"
_MEMORY: Final = "memory"
# If a host's latest sample is below the limit by more than this fraction of the host's capacity, the host is not hot,
# even if its averages are high.
_COOLED_BY: Final = 0.15


def measured_use(fleet: PlannedFleet) -> FleetUse:
    """Return each host's use: its measured load, or its allocations if it has no load record."""
    allocated, readings = allocated_use(fleet), fleet.read_loads()
    if not readings.records:
        return allocated
    hosts, instances = dict(allocated.hosts), dict(allocated.instances)
    must_stay = set[str]()
    # If an instance has just moved, its averages are still in its former host's record, so search every host's record.
    records = sorted(readings.records.values(), key=lambda record: record.measured_at)
    last_known = {name: each.smoothed for record in records for name, each in record.history.instances.items()}
    names_on: dict[str, list[str]] = {host: [] for host in fleet.nodes_of}
    for name in fleet.instances:
        names_on[fleet.host_of(name)].append(name)
    for host in allocated.hosts:
        node = fleet.nodes_of[host][0]
        if (record := readings.records.get(node.id)) is None:
            continue
        if record.expires_at < readings.now:
            del hosts[host]
            continue
        options = fleet.shards[fleet.shard_of[host]].engine().rules.options
        sizes = {name: Load.allocated(fleet.instances[name].request.resources) for name in names_on[host]}
        loads = _instance_loads(record, sizes, last_known, options[NEW_INSTANCE_CPU.name])
        hosts[host], instance_uses = _host_use(record, loads, Load.physical(node.resources), options)
        instances |= instance_uses
        is_hot = _is_hot(hosts[host], record.load.total.latest)
        must_stay.update(name for name in sizes if not (is_hot and _is_measured_for_window(record, name, readings)))
    return FleetUse(hosts, instances, must_stay)


def _instance_loads(
    record: LoadRecord, sizes: Mapping[str, Load], last_known: Mapping[str, SmoothedUse], new_instance_cpu: float
) -> dict[str, SmoothedUse]:
    """Return each instance's load.

    If an instance is too new to show in this host's samples, its load is estimated. The estimate is at least the load
    that LoadFilter assumes for a new instance.
    """
    loads = {}
    for name, size in sizes.items():
        on_host = record.history.instances.get(name)
        if on_host and record.measured_at >= on_host.warm_at:
            loads[name] = on_host.smoothed
        else:
            latest, mean, variance = last_known.get(name) or SmoothedUse(Load(), Load())
            assumed = Load(max(mean.cpus, new_instance_cpu * size.cpus), max(mean.memory_mb, size.memory_mb))
            loads[name] = SmoothedUse(latest, assumed, variance)
    return loads


def _host_use(
    record: LoadRecord, loads: Mapping[str, SmoothedUse], size: Load, options: Mapping[str, Any]
) -> tuple[HostUse, dict[str, Amounts]]:
    """Return the host's use with the instances that it has now, and each instance's share of that use."""
    history = record.history
    cpus = history.other.cpus + sum(each.mean.cpus for each in loads.values())
    memory_mb = history.other.memory_mb + sum(each.mean.memory_mb for each in loads.values())
    variance = sum(each.cpu_variance for each in loads.values())
    sampled_variance = sum(each.smoothed.cpu_variance for each in history.instances.values())
    # Add the part of the host's measured variance that the sampled instances do not explain.
    variance = max(variance + record.load.total.cpu_variance - sampled_variance, 0.0)
    instance_uses: dict[str, Amounts] = {}
    for name, each in loads.items():
        # The host's standard deviation is divided among its instances in proportion to their variances.
        deviation = each.cpu_variance / math.sqrt(max(variance, each.cpu_variance)) if each.cpu_variance else 0.0
        instance_uses[name] = {_CPU: each.mean.cpus + DEVIATIONS * deviation, _MEMORY: each.mean.memory_mb}
    used = {_CPU: usual_peak_cpus(cpus, variance), _MEMORY: memory_mb}
    limits = {_CPU: options[MAX_CPU.name], _MEMORY: options[MAX_MEMORY.name]}
    return HostUse(used, {_CPU: size.cpus, _MEMORY: size.memory_mb}, limits), instance_uses


def _is_hot(use: HostUse, latest: Load) -> bool:
    return any(
        0 < use.limits[name] * use.capacity[name] <= min(use.used[name], sample + _COOLED_BY * use.capacity[name])
        for name, sample in ((_CPU, latest.cpus), (_MEMORY, latest.memory_mb))
    )


def _is_measured_for_window(record: LoadRecord, instance: str, readings: LoadReadings) -> bool:
    """Return whether the instance has been measured on this host for a whole smoothing window.

    Requiring this also keeps an instance from being moved again soon after a move.
    """
    on_host = record.history.instances.get(instance)
    return on_host is not None and record.measured_at >= on_host.warm_at + readings.settings.window
