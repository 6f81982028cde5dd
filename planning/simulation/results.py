"""Collects samples during a simulation and computes its summary figures."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple

import msgspec
import numpy as np

from shardsched.engine.columns import Mask, Vector
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts.fleet import Node, NodeUsage
from shardsched.model.hosts.inventory import Host
from shardsched.model.numa.topology import WHOLE_DEVICE
from shardsched.model.requests.request import Request

# Devices of all models count as one resource class, in thousandths of a device.
DEVICES: Final = "devices"
# Stranded capacity is measured for at most this many request sizes.
_MAX_SIZES: Final = 32


class Sample(NamedTuple):
    """The state of one or more shards at one moment. `placed`, `refused` and `bytes_pulled` are cumulative."""

    capacity: Counter[str]
    used: Counter[str]
    stranded: Counter[str]  # Capacity that is free but unusable. See UsageSampler.
    hosts_in_use: int
    waiting: int
    placed: int
    refused: int
    bytes_pulled: int

    def fraction_of_capacity(self, amounts: Mapping[str, float], resource_class: str) -> float:
        return amounts.get(resource_class, 0) / (self.capacity[resource_class] or 1)


class DurationSummary(msgspec.Struct, frozen=True):
    mean: float
    median: float
    p95: float
    longest: float


class SimulationFigures(msgspec.Struct, frozen=True):
    """The summary of a simulation. The start-up figures cover only the instances whose image is known."""

    hosts: int
    requests: int
    placed: int
    acceptance: float | None  # The fraction of the requests that were placed.
    refused_by: dict[str, int]  # How many requests each resource or rule refused.
    use: dict[str, float]  # The mean over the trace, as a fraction of capacity.
    stranded: dict[str, float]  # The mean fraction of capacity that is free but unusable. See UsageSampler.
    hosts_in_use: float  # The mean over the trace.
    waited: int  # The number of placed requests that had to wait.
    wait_seconds: DurationSummary | None  # Covers all placed requests, even if they did not wait.
    startup_seconds: DurationSummary | None
    cold_starts: int  # The number of starts that pulled an image.
    bytes_pulled: int


@dataclass
class ShardResults:
    """One shard's measurements.

    A request counts in the shard that placed it. If no shard placed it, it counts in the first shard that refused it.
    """

    hosts: int = 0
    waiting: int = 0
    cold_starts: int = 0
    bytes_pulled: int = 0
    refused_by: Counter[str] = field(default_factory=Counter)
    waits: list[float] = field(default_factory=list)  # The seconds that each placed request waited.
    startups: list[float] = field(default_factory=list)  # The seconds that each instance took to start.
    samples: list[Sample] = field(default_factory=list)

    @classmethod
    def sum_of(cls, shard_results: Sequence["ShardResults"]) -> "ShardResults":
        total = cls(samples=list(map(_sum_samples, zip(*(results.samples for results in shard_results), strict=True))))
        for results in shard_results:
            total.hosts += results.hosts
            total.cold_starts += results.cold_starts
            total.bytes_pulled += results.bytes_pulled
            total.refused_by += results.refused_by
            total.waits += results.waits
            total.startups += results.startups
        return total

    @property
    def resource_classes(self) -> list[str]:
        """The resource classes that were in use at some time."""
        return sorted({name for sample in self.samples for name in +sample.used})

    def figures(self) -> SimulationFigures:
        placed = len(self.waits)
        requests = placed + self.refused_by.total()
        return SimulationFigures(
            hosts=self.hosts,
            requests=requests,
            placed=placed,
            acceptance=round(placed / requests, 6) if requests else None,
            refused_by=dict(self.refused_by.most_common()),
            use={
                name: _mean(sample.fraction_of_capacity(sample.used, name) for sample in self.samples)
                for name in self.resource_classes
            },
            stranded={
                name: _mean(sample.fraction_of_capacity(sample.stranded, name) for sample in self.samples)
                for name in self.resource_classes
            },
            hosts_in_use=_mean(sample.hosts_in_use for sample in self.samples),
            waited=sum(seconds > 0 for seconds in self.waits),
            wait_seconds=_summarize_durations(self.waits),
            startup_seconds=_summarize_durations(self.startups),
            cold_starts=self.cold_starts,
            bytes_pulled=self.bytes_pulled,
        )


class SimulationResult(NamedTuple):
    """The results of replaying a trace under one configuration."""

    configuration: str
    times: Sequence[float]  # The sample times, in seconds from the trace's first event.
    shards: dict[str, ShardResults]
    all_shards: ShardResults  # The sum over all shards.
    decisions: int  # How many scheduling decisions were made, including retries.


def demand_of(request: Request) -> dict[str, int]:
    """Return the resources of one instance, with its devices as an extra resource class."""
    devices = sum(entry.count * entry.milli for entry in request.devices)
    return {name: amount for name, amount in (*request.resources.items(), (DEVICES, devices)) if amount}


def supply_of(host: Host | Node) -> dict[str, int]:
    """Return the capacity of a host, with its devices as an extra resource class."""
    supply = {name: resource.capacity for name, resource in host.resources.items()}
    devices = sum(device.count for node in host.topology.numa for device in node.devices) if host.topology else 0
    return supply | {DEVICES: devices * WHOLE_DEVICE} if devices else supply


class UsageSampler:
    """Samples a shard's usage and its stranded capacity.

    For one request, a host's free capacity is stranded if the request does not fit on that host. A sample averages
    the stranded capacity over the trace's most common request sizes. A size is ignored if it is too large for every
    host of the shard, even an empty one.
    """

    def __init__(self, hosts: HostTable, sizes: Counter[tuple[tuple[str, int], ...]]) -> None:
        self._hosts = hosts
        supplies = list(map(supply_of, hosts.nodes))
        classes = {name for supply in supplies for name in supply}
        self._capacity = {
            name: np.array([supply.get(name, 0) for supply in supplies], float) for name in sorted(classes)
        }
        self._enabled = np.array([node.enabled for node in hosts.nodes], bool)
        feasible_sizes = (
            (size, count)
            for size, count in sizes.most_common()
            if size and classes.issuperset(dict(size)) and _has_room(self._capacity, size).any()
        )
        self._sizes = list(itertools.islice(feasible_sizes, _MAX_SIZES))

    @staticmethod
    def sizes_of(requests: Iterable[Request]) -> Counter[tuple[tuple[str, int], ...]]:
        """Count the requests of each size. A size is a tuple of (resource class, amount) pairs."""
        return Counter(tuple(demand_of(request).items()) for request in requests)

    def sample(self, results: ShardResults) -> Sample:
        free = {name: self._hosts.free(name) for name in self._capacity if name != DEVICES}
        if DEVICES in self._capacity:
            free[DEVICES] = self._capacity[DEVICES] - self._hosts.by_state(_devices_taken, _devices_taken)
        # For each enabled node, this is the fraction of the requests that do not fit on it.
        stranded_fraction = sum(
            (count * ~_has_room(free, size) for size, count in self._sizes), np.zeros(len(self._hosts))
        )
        stranded_fraction *= self._enabled / (sum(count for _, count in self._sizes) or 1)
        return Sample(
            capacity=Counter({name: int(column.sum()) for name, column in self._capacity.items()}),
            used=Counter({name: int((column - free[name]).sum()) for name, column in self._capacity.items()}),
            stranded=Counter(
                {name: round(float(np.maximum(column, 0) @ stranded_fraction)) for name, column in free.items()}
            ),
            hosts_in_use=int(np.count_nonzero(self._hosts.instances)),
            waiting=results.waiting,
            placed=len(results.waits),
            refused=results.refused_by.total(),
            bytes_pulled=results.bytes_pulled,
        )


def _devices_taken(_node: Node, usage: NodeUsage) -> float:
    return sum(milli for _, milli in usage.numa.devices)


def _has_room(free: Mapping[str, Vector], size: Iterable[tuple[str, int]]) -> Mask:
    fits: Mask = np.logical_and.reduce([free[name] >= amount for name, amount in size])
    return fits


def _sum_samples(samples: Sequence[Sample]) -> Sample:
    return Sample._make(sum(column[1:], column[0]) for column in zip(*samples, strict=True))


def _mean(values: Iterable[float]) -> float:
    return round(float(np.mean(list(values))), 6)


def _summarize_durations(seconds: Sequence[float]) -> DurationSummary | None:
    if not seconds:
        return None
    figures = (np.mean(seconds), *np.percentile(seconds, (50, 95, 100)))
    return DurationSummary(*(round(float(figure), 3) for figure in figures))
