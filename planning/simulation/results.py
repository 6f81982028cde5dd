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
_MAX_SIZES: Final = 32


class Sample(NamedTuple):
    """The state of one or more shards at one moment. `placed`, `refused` and `bytes_pulled` are cumulative."""

    capacity: Counter[str]
    used: Counter[str]
    stranded: Counter[str]
    hosts_in_use: int
    waiting: int
    placed: int
    refused: int
    bytes_pulled: int

    def share(self, amounts: Mapping[str, float], resource_class: str) -> float:
        return amounts.get(resource_class, 0) / (self.capacity[resource_class] or 1)


class DurationSummary(msgspec.Struct, frozen=True):
    mean: float
    median: float
    p95: float
    longest: float


class Figures(msgspec.Struct, frozen=True):
    """The summary of a simulation. The start-up figures cover only the instances whose image is known."""

    hosts: int
    requests: int
    placed: int
    acceptance: float | None
    refused_by: dict[str, int]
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
    """One shard's measurements. A request counts in the shard that placed it, or else the first shard to refuse it."""

    hosts: int = 0
    waiting: int = 0
    cold_starts: int = 0
    bytes_pulled: int = 0
    refused_by: Counter[str] = field(default_factory=Counter)
    waits: list[float] = field(default_factory=list)
    startups: list[float] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)

    @classmethod
    def of_all(cls, records: Sequence["ShardResults"]) -> "ShardResults":
        whole = cls(samples=list(map(_sum, zip(*(record.samples for record in records), strict=True))))
        for record in records:
            whole.hosts += record.hosts
            whole.cold_starts += record.cold_starts
            whole.bytes_pulled += record.bytes_pulled
            whole.refused_by += record.refused_by
            whole.waits += record.waits
            whole.startups += record.startups
        return whole

    @property
    def classes(self) -> list[str]:
        """The resource classes that were in use at some time."""
        return sorted({name for sample in self.samples for name in +sample.used})

    def figures(self) -> Figures:
        placed = len(self.waits)
        requests = placed + self.refused_by.total()
        return Figures(
            hosts=self.hosts,
            requests=requests,
            placed=placed,
            acceptance=round(placed / requests, 6) if requests else None,
            refused_by=dict(self.refused_by.most_common()),
            use={name: _mean(row.share(row.used, name) for row in self.samples) for name in self.classes},
            stranded={name: _mean(row.share(row.stranded, name) for row in self.samples) for name in self.classes},
            hosts_in_use=_mean(sample.hosts_in_use for sample in self.samples),
            waited=sum(seconds > 0 for seconds in self.waits),
            wait_seconds=_summarize_durations(self.waits),
            startup_seconds=_summarize_durations(self.startups),
            cold_starts=self.cold_starts,
            bytes_pulled=self.bytes_pulled,
        )


class SimulationResult(NamedTuple):
    configuration: str
    times: Sequence[float]  # The sample times, in seconds from the trace's first event.
    shards: dict[str, ShardResults]
    all_shards: ShardResults  # The sum over all shards.
    decisions: int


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

    Free capacity is stranded for a request if its host lacks another resource that the request needs. The sample is the
    mean over the trace's most common request sizes, ignoring sizes that no host of the shard could ever hold.
    """

    def __init__(self, hosts: HostTable, sizes: Counter[tuple[tuple[str, int], ...]]) -> None:
        self._hosts = hosts
        supplies = list(map(supply_of, hosts.nodes))
        classes = {name for supply in supplies for name in supply}
        self._capacity = {name: np.array([row.get(name, 0) for row in supplies], float) for name in sorted(classes)}
        self._enabled = np.array([node.enabled for node in hosts.nodes], bool)
        feasible_sizes = (
            (size, count)
            for size, count in sizes.most_common()
            if size and classes.issuperset(dict(size)) and _has_room(self._capacity, size).any()
        )
        self._sizes = list(itertools.islice(feasible_sizes, _MAX_SIZES))

    @staticmethod
    def sizes_of(requests: Iterable[Request]) -> Counter[tuple[tuple[str, int], ...]]:
        return Counter(tuple(demand_of(request).items()) for request in requests)

    def sample(self, record: ShardResults) -> Sample:
        free = {name: self._hosts.free(name) for name in self._capacity if name != DEVICES}
        if DEVICES in self._capacity:
            free[DEVICES] = self._capacity[DEVICES] - self._hosts.by_state(_devices_taken, _devices_taken)
        unusable = sum((count * ~_has_room(free, size) for size, count in self._sizes), np.zeros(len(self._hosts)))
        unusable *= self._enabled / (sum(count for _, count in self._sizes) or 1)
        return Sample(
            capacity=Counter({name: int(column.sum()) for name, column in self._capacity.items()}),
            used=Counter({name: int((column - free[name]).sum()) for name, column in self._capacity.items()}),
            stranded=Counter({name: round(float(np.maximum(column, 0) @ unusable)) for name, column in free.items()}),
            hosts_in_use=int(np.count_nonzero(self._hosts.instances)),
            waiting=record.waiting,
            placed=len(record.waits),
            refused=record.refused_by.total(),
            bytes_pulled=record.bytes_pulled,
        )


def _devices_taken(_node: Node, usage: NodeUsage) -> float:
    return sum(milli for _, milli in usage.numa.devices)


def _has_room(free: Mapping[str, Vector], size: Iterable[tuple[str, int]]) -> Mask:
    fits: Mask = np.logical_and.reduce([free[name] >= amount for name, amount in size])
    return fits


def _sum(samples: Sequence[Sample]) -> Sample:
    return Sample._make(sum(column[1:], column[0]) for column in zip(*samples, strict=True))


def _mean(values: Iterable[float]) -> float:
    return round(float(np.mean(list(values))), 6)


def _summarize_durations(seconds: Sequence[float]) -> DurationSummary | None:
    if not seconds:
        return None
    figures = (np.mean(seconds), *np.percentile(seconds, (50, 95, 100)))
    return DurationSummary(*(round(float(figure), 3) for figure in figures))
