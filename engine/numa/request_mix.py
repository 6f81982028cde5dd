"""Learns the mix of request types that a shard receives, and estimates how much of each host such requests can use.

The estimate measures fragmentation: free CPUs or devices are worth little if typical requests do not fit in them.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardsched.engine.columns import Mask, Vector
from shardsched.engine.lru_cache import LruCache
from shardsched.engine.numa.demand import NumaDemand, PoolDemand, demand_of
from shardsched.engine.numa.device_shares import free_share_values
from shardsched.engine.numa.host_state import HostNumaState
from shardsched.engine.numa.search import exceeds_one_node
from shardsched.model.numa.cpu_lists import union
from shardsched.model.numa.topology import VCPU, WHOLE_DEVICE, DevicesWanted
from shardsched.model.numa.topology_masks import HostTopologyMasks
from shardsched.model.requests.request import Request

# Hosts are scored against a snapshot of the mix, which includes this many of the most common types.
_MAX_TYPES_WEIGHED = 128
_MAX_TYPES_COUNTED = 1024  # Rarer types are counted too, because they may become common enough for a snapshot.
# A new snapshot invalidates every host's score, so snapshots should be rare. The interval between them doubles each
# time, up to this many requests.
_LONGEST_INTERVAL = 4096
_DECAY = 0.75  # Once the interval is at its longest, each snapshot multiplies the counts by this.
# Free CPUs or devices are stranded for a request type if another resource, such as memory, would run out first.
# Stranded capacity loses only this fraction of its value, because other types can still use it.
_STRANDED_PENALTY = 0.3
# If requests take fractions of a device, `device_shares` gives a value to each device's unused fraction (its free
# share). These values are added to the estimate with this weight. The weight is high, so a request goes to the host
# whose free shares would lose the least value. The rest of the estimate mostly breaks ties.
_FREE_SHARE_WEIGHT = 10
_UNLIMITED = 1e9
_ALMOST_ONE = 1 - 1e-12  # One, with a margin for floating-point error.
_STATE_CACHE_SIZE = 16_384
_TOPOLOGY_CACHE_SIZE = 1024


class RequestType(msgspec.Struct, frozen=True, cache_hash=True):
    """The parts of a request that decide whether it fits."""

    resources: tuple[tuple[str, int], ...]
    demand: NumaDemand | None


def request_type_of(request: Request) -> RequestType:
    return RequestType(tuple(sorted(request.resources.items())), demand_of(request))


class RequestMix:
    """Counts a shard's requests by type, with more weight for recent ones."""

    def __init__(self) -> None:
        self._counts: dict[RequestType, float] = {}
        self._request_count = self._next_snapshot_at = 0
        self._snapshot_counts: list[tuple[RequestType, float]] = []
        self._snapshot: MixSnapshot | None = None

    def record(self, request_type: RequestType) -> None:
        self._counts[request_type] = self._counts.get(request_type, 0.0) + 1
        self._request_count += 1
        if self._request_count >= self._next_snapshot_at:
            most_common = sorted(self._counts.items(), key=lambda counted: -counted[1])[:_MAX_TYPES_COUNTED]
            self._snapshot_counts, self._snapshot = most_common[:_MAX_TYPES_WEIGHED], None
            self._next_snapshot_at = self._request_count + min(self._request_count, _LONGEST_INTERVAL)
            decay = _DECAY if self._request_count >= _LONGEST_INTERVAL else 1.0
            self._counts = {request_type: count * decay for request_type, count in most_common}

    @property
    def snapshot(self) -> "MixSnapshot":
        if self._snapshot is None:
            self._snapshot = MixSnapshot(self._snapshot_counts)
        return self._snapshot


class MixSnapshot:
    """The request mix at one moment, as arrays with one element for each request type.

    A type that pins CPUs or uses devices can use free CPUs or devices only in multiples of its size.
    If no type pins CPUs or uses devices, free VCPU is counted instead. Either way, if a host has too little of any
    resource for one instance of a type, that type can use nothing there. If a resource such as memory would run out
    first, some of the free CPUs or devices are stranded, and count for less.
    Devices are measured in thousandths of a device ("milli").
    """

    def __init__(self, counts: Sequence[tuple[RequestType, float]]) -> None:
        request_types = [request_type for request_type, _ in counts]
        self._frequencies = np.array([count for _, count in counts]) / (sum(count for _, count in counts) or 1)
        self._classes = sorted({name for request_type in request_types for name, _ in request_type.resources})
        # `needs` is indexed by resource class, host and request type. Its host axis has length 1, for broadcasting.
        needs = self.amounts([dict(request_type.resources) for request_type in request_types]).T[:, None, :]
        self._instances_per_unit = (needs > 0) / np.maximum(needs, 1)
        self._unlimited_if_unused = (needs == 0) * _UNLIMITED
        demands = [request_type.demand or NumaDemand() for request_type in request_types]
        self._largest_pools = [_largest_exclusive_pool(demand) for demand in demands]
        self._largest_device_requests = [
            max(demand.devices, key=lambda wanted: wanted.count * wanted.milli, default=None) for demand in demands
        ]
        # Each type's memory as (page size, kilobytes), for its first page size only. None if the type needs no memory
        # from NUMA nodes, or only prefers local memory.
        self._bound_memory = [
            demand.memory[0] if demand.memory and demand.policy != "preferred" else None for demand in demands
        ]
        self._device_counts = np.array([wanted.count if wanted else 0 for wanted in self._largest_device_requests])
        self._device_milli = np.array([wanted.milli if wanted else 0 for wanted in self._largest_device_requests])
        # So that CPUs and devices can be added together, each is divided by the amount that an average request uses.
        cpus = np.array([pool.cpus if pool else 0 for pool in self._largest_pools])
        milli = self._device_counts * self._device_milli
        self._mean_cpus, self._mean_milli = float(self._frequencies @ cpus), float(self._frequencies @ milli)
        if self._mean_cpus or self._mean_milli:
            self._type_sizes = cpus / (self._mean_cpus or 1) + milli / (self._mean_milli or 1)
        else:
            self._type_sizes = np.array(
                [dict(request_type.resources).get(VCPU, _UNLIMITED) for request_type in request_types], np.float64
            )
        self._shares_devices = any(wanted and wanted.milli < WHOLE_DEVICE for wanted in self._largest_device_requests)
        self._share_values_by_model: LruCache[list[float]] = LruCache(_TOPOLOGY_CACHE_SIZE)
        self._usable_by_state: LruCache[Vector] = LruCache(_STATE_CACHE_SIZE)
        self._topology_matches: LruCache[_TopologyMatches] = LruCache(_TOPOLOGY_CACHE_SIZE)

    def amounts(self, mappings: Sequence[Mapping[str, float]]) -> NDArray[np.float64]:
        """Return a matrix with a row for each mapping and a column for each resource class that the mix uses."""
        rows = [[amounts.get(name, 0) for name in self._classes] for amounts in mappings]
        return np.array(rows, np.float64).reshape(len(mappings), len(self._classes))

    def usable_capacity(self, states: Sequence[HostNumaState | None], free: NDArray[np.float64]) -> Vector:
        """Return how much of each host a request type could use, averaged over the types by their frequency.

        `free` is a matrix of free resources, built by `amounts()`. It has a row for each state, or one shared row.
        """
        # For each host and type, count the instances that each resource class allows. The smallest count is what fits.
        count_by_class = np.maximum(free, 0).T[:, :, None] * self._instances_per_unit + self._unlimited_if_unused
        instance_count = count_by_class.min(axis=0, initial=_UNLIMITED)
        usable: NDArray[np.float64]
        if self._mean_cpus or self._mean_milli or not self._classes:
            usable = np.array([self._usable_cpus_and_devices(state) for state in states])
        else:
            # No type pins CPUs or uses devices, so measure free VCPU, or else the first resource class.
            measured_column = self._classes.index(VCPU) if VCPU in self._classes else 0
            usable = np.broadcast_to(free[:, [measured_column]], (len(states), len(self._frequencies)))
        stranded = np.maximum(usable - instance_count * self._type_sizes, 0)
        value_by_type = (usable - _STRANDED_PENALTY * stranded) * (instance_count >= _ALMOST_ONE)
        usable_capacity: Vector = value_by_type @ self._frequencies
        if self._shares_devices:
            share_values = np.array([self._value_of_free_shares(state) if state else 0.0 for state in states])
            usable_capacity += _FREE_SHARE_WEIGHT * share_values * WHOLE_DEVICE / self._mean_milli
        return usable_capacity

    def scarce_cpus(self, topology: HostTopologyMasks) -> int:
        """Return a bit mask of the CPUs whose core type or frequency is required by some request type."""
        return self._matches_on(topology).scarce_cpus

    def _matches_on(self, topology: HostTopologyMasks) -> "_TopologyMatches":
        return self._topology_matches.get(
            topology, lambda: _TopologyMatches(topology, self._largest_pools, self._largest_device_requests)
        )

    def _value_of_free_shares(self, state: HostNumaState) -> float:
        """Return what the host's free shares of devices are worth, in whole devices."""
        free = state.free_devices
        return sum(self._share_values(device.model)[max(free[device.id], 0)] for device in state.masks.devices)

    def _share_values(self, model: str) -> list[float]:
        def compute() -> list[float]:
            frequencies: defaultdict[int, float] = defaultdict(float)
            for wanted, frequency in zip(self._largest_device_requests, self._frequencies, strict=True):
                if wanted and wanted.milli < WHOLE_DEVICE and wanted.matches(model):
                    frequencies[wanted.milli] += frequency * wanted.count
            return list(free_share_values(frequencies).tolist())

        return self._share_values_by_model.get(model, compute)

    def _usable_cpus_and_devices(self, state: HostNumaState | None) -> Vector:
        """Return the free CPUs and devices that each request type could use, in units of an average request."""
        if state is None:
            return np.zeros(len(self._frequencies))

        def usable() -> Vector:
            total = np.zeros(len(self._frequencies))
            if self._mean_cpus:
                total += self._usable_cpus(state) / self._mean_cpus
            if self._mean_milli:
                total += self._usable_milli(state) / self._mean_milli
            return total

        return self._usable_by_state.get(state.equivalence_key, usable)

    def _usable_milli(self, state: HostNumaState) -> Vector:
        free = np.array([state.free_devices[device.id] for device in state.masks.devices], np.float64)
        fitting = self._matches_on(state.masks).matching_devices & (free >= self._device_milli[:, None])
        in_whole_shares = free - free % np.maximum(self._device_milli, 1)[:, None]
        usable: Vector = (fitting * in_whole_shares).sum(axis=1) * (fitting.sum(axis=1) >= self._device_counts)
        return usable

    def _usable_cpus(self, state: HostNumaState) -> Vector:
        matches, nodes = self._matches_on(state.masks), state.masks.nodes
        free_threads = [state.pinnable_cpu_count_on(node, state.free_cpus) for node in nodes]
        free_in_whole_cores = [state.pinnable_cpu_count_on(node, state.free_cpus_in_whole_cores) for node in nodes]
        usable = np.zeros(len(self._frequencies))
        for index, pool in enumerate(self._largest_pools):
            if pool is None:
                continue
            free = free_in_whole_cores if pool.needs_whole_cores else free_threads
            if matches.spans_nodes[index]:
                instance_count = sum(free) // pool.cpus
            else:
                # The requested CPUs form `spread` parts, each for a different NUMA node. Count the parts per node.
                parts = [cpus * pool.spread // pool.cpus for cpus in free]
                if pages := self._bound_memory[index]:
                    size, kilobytes = pages
                    by_memory = (state.free_memory.get((node, size), 0) * pool.spread // kilobytes for node in nodes)
                    parts = list(map(min, parts, by_memory))
                instance_count = sum(parts) // pool.spread
                if pool.spread > 1:
                    # An instance cannot have all of its parts on the NUMA node with the most room. So each instance
                    # needs room for at least one part on the other nodes.
                    instance_count = min(instance_count, sum(parts) - max(parts))
            usable[index] = min(instance_count, state.spare_cpu_count // pool.cpus) * pool.cpus
        return usable


class _TopologyMatches:
    """Which CPUs and devices of one host topology match each request type. It does not depend on usage."""

    def __init__(
        self, topology: HostTopologyMasks, pools: Sequence[PoolDemand | None], devices: Sequence[DevicesWanted | None]
    ) -> None:
        self.spans_nodes = [bool(pool and exceeds_one_node(topology, pool)) for pool in pools]
        matches = [[bool(wanted and wanted.matches(device.model)) for device in topology.devices] for wanted in devices]
        self.matching_devices: Mask = np.array(matches, bool).reshape(len(devices), len(topology.devices))
        selective = (pool for pool in pools if pool and (pool.core_type or pool.min_mhz))
        self.scarce_cpus = union(topology.matching_cpus(pool.core_type, pool.min_mhz) for pool in selective)


def _largest_exclusive_pool(demand: NumaDemand) -> PoolDemand | None:
    return max((pool for pool in demand.pools if pool.type == "exclusive"), key=lambda pool: pool.cpus, default=None)
