"""Adds a sample of measured CPU and memory use to a node's moving averages.

Each instance has its own averages, and the node's mean is their sum plus the use that belongs to no instance. The mean
therefore changes as soon as an instance moves, and a host does not look busy long after its busy instances have left.
"""

import math
from collections.abc import Iterable, Mapping

from shardsched.model.hosts.load import (
    HostLoadSettings,
    HostSample,
    InstanceLoad,
    InstanceSample,
    Load,
    LoadHistory,
    LoadRecord,
    NodeLoad,
    SmoothedUse,
)

_UNMEASURED = InstanceSample()
# A CPU counter that jumps gives an absurd rate, which would stay in the averages for days. A sample is therefore capped
# at this multiple of the node's CPUs. The multiple is above 1 because a machine can have more CPUs than it offers to
# instances.
_MAX_SAMPLE_PER_CPU = 2.0


def add_sample(
    previous: LoadRecord | None,
    sample: HostSample,
    node_cpus: float,
    allocations: Mapping[str, Load],
    now: float,
    settings: HostLoadSettings,
) -> LoadRecord:
    """Return the node's new record. `allocations` has the CPUs and memory allocated to each of its instances now."""
    max_cpus = _MAX_SAMPLE_PER_CPU * node_cpus
    latest = Load(min(sample.cpus, max_cpus), sample.memory_mb)
    history = previous.history if previous else LoadHistory(now, {}, Load(), [])
    # A sample's weight grows with the time since the last sample. Cap that time, because otherwise a spike after an
    # outage of the monitoring would look like lasting load.
    elapsed = min(max(now - previous.measured_at, 0.0), settings.max_age) if previous else 0.0
    departed = [each.smoothed for name, each in history.instances.items() if name not in allocations]
    departures = [(time, cpus) for time, cpus in history.departures if now - time < settings.warm_up]
    if departed:
        departures.append((now, sum(each.latest.cpus for each in departed)))
    # A sample is an average over some minutes, so it may still include the instances that have left. Subtract their
    # CPUs, but do not go below the use that is expected without them.
    # `history.other` is the smoothed use that belongs to no instance.
    expected_cpus = history.other.cpus + sum(
        each.smoothed.mean.cpus for name, each in history.instances.items() if name in allocations
    )
    cpus = max(min(latest.cpus, expected_cpus), latest.cpus - sum(cpus for _, cpus in departures))
    loads = _instance_loads(Load(cpus, sample.memory_mb), sample.instances, allocations, max_cpus)

    # The samples show a new instance's full load only after `warm_up` seconds. Until then, its load is estimated from
    # its allocation. Without a recent sample, there is no way to tell which instances are new, so none gets a warm-up.
    # Treating them all as new would count each one twice, in the sample and by its allocation, and the host would look
    # full.
    warm_at_if_new = now + settings.warm_up if previous and now <= previous.expires_at else now
    instances, instances_deviation = {}, 0.0
    for name, load in loads.items():
        warm_at, smoothed = history.instances.get(name) or (warm_at_if_new, None)
        if smoothed is None or now < warm_at:
            instances[name] = InstanceLoad(warm_at, SmoothedUse(load, load))
        else:
            weight = _weight(elapsed, now - warm_at, settings.window)
            instances_deviation += load.cpus - smoothed.mean.cpus
            variance = _variance(smoothed.cpu_variance, load.cpus - smoothed.mean.cpus, weight)
            instances[name] = InstanceLoad(warm_at, SmoothedUse(load, _mean(smoothed.mean, load, weight), variance))

    weight = _weight(elapsed, now - history.since, settings.window) if previous else 1.0
    instances_total = _sum(loads.values())
    other_sample = Load(cpus - instances_total.cpus, sample.memory_mb - instances_total.memory_mb)
    other = _mean(history.other, other_sample, weight)
    # Track the node's variance separately. If its instances are busy at the same times, the node's variance is more
    # than the sum of their variances.
    variance = previous.load.total.cpu_variance - sum(each.cpu_variance for each in departed) if previous else 0.0
    variance = _variance(max(variance, 0.0), instances_deviation + other_sample.cpus - history.other.cpus, weight)
    mean = _sum([other, *(each.smoothed.mean for each in instances.values())])
    measured_allocations = (allocations[name] for name, each in instances.items() if now >= each.warm_at)
    node = NodeLoad(SmoothedUse(latest, mean, variance), _sum(measured_allocations))
    return LoadRecord(now, now + settings.max_age, node, LoadHistory(history.since, instances, other, departures))


def _instance_loads(
    host: Load, samples: Mapping[str, InstanceSample], allocations: Mapping[str, Load], max_cpus: float
) -> dict[str, Load]:
    """Return each instance's load: its own sample if it has one, or else a part of the host's load."""
    measured = [samples.get(name, _UNMEASURED) for name in allocations]
    sizes = allocations.values()
    measured_cpus = [None if each.cpus is None else min(each.cpus, max_cpus) for each in measured]
    cpus = _fill_in_unmeasured(host.cpus, measured_cpus, [each.cpus for each in sizes])
    memory = _fill_in_unmeasured(
        host.memory_mb, [each.memory_mb for each in measured], [each.memory_mb for each in sizes]
    )
    return dict(zip(allocations, map(Load, cpus, memory), strict=True))


def _fill_in_unmeasured(total: float, measured: list[float | None], sizes: list[float]) -> list[float]:
    """Divide the rest of the host's total among the instances without a sample, in proportion to their sizes."""
    pairs = list(zip(measured, sizes, strict=True))
    unmeasured_use = total - sum(filter(None, measured))
    unmeasured_size = sum(size for value, size in pairs if value is None)
    used_fraction = min(max(unmeasured_use / unmeasured_size, 0.0), 1.0) if unmeasured_size else 0.0
    return [used_fraction * size if value is None else value for value, size in pairs]


def _weight(elapsed: float, age: float, window: float) -> float:
    """Return the weight of a new sample. While the average's `age` is below `window`, all samples count equally."""
    return max(1 - math.exp(-elapsed / window), elapsed / (max(age, 0.0) + elapsed)) if elapsed else 0.0


def _mean(mean: Load, sample: Load, weight: float) -> Load:
    cpus = mean.cpus + weight * (sample.cpus - mean.cpus)
    # Rounding keeps the stored JSON short.
    return Load(round(cpus, 5), round(mean.memory_mb + weight * (sample.memory_mb - mean.memory_mb), 1))


def _variance(variance: float, deviation: float, weight: float) -> float:
    return round((1 - weight) * (variance + weight * deviation**2), 6)


def _sum(loads: Iterable[Load]) -> Load:
    return Load(*map(sum, zip(*loads, strict=True)))
