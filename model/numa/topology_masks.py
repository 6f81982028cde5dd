"""A host's NUMA topology with its CPU sets as bit masks, computed once for all hosts with the same topology."""

import functools
from collections import Counter
from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import NamedTuple

from shardsched.model.numa.assignment import ORDINARY_PAGES
from shardsched.model.numa.cpu_lists import bits, mask_of, union
from shardsched.model.numa.topology import CoreType, CpuKind, NumaNode, PoolSizes, Topology


class CoreGroup(NamedTuple):
    """Cores that are interchangeable for every request. Each of `cores` is a mask of `threads` CPUs."""

    node: int  # The NUMA node's id.
    cache: int  # The mask of the CPUs in the same cache cluster.
    type: CoreType
    mhz: int
    threads: int
    cores: tuple[int, ...]
    cpus: int  # The union of `cores`.


class HostDevice(NamedTuple):
    id: str
    model: str
    node: int


class HostTopologyMasks:
    """A topology's CPUs, memory and devices. In this class, a "node" is a NUMA node's id.

    An instance asks for CPUs in pools (see CpuPool). An exclusive pool may use the `pinnable` CPUs, and a shared pool
    may use the `sharable` CPUs. Without fixed pool sizes, every unreserved CPU is in both sets.

    `nodes` maps each node to the mask of its CPUs. `caches` maps each node to one CPU mask per cache cluster. `memory`
    maps a node and a page size to kilobytes.
    """

    def __init__(self, topology: Topology, sizes: PoolSizes | None) -> None:
        nodes_by_id = {node_id(node, position): node for position, node in enumerate(topology.numa)}
        self.nodes = {number: mask_of(chain(*node.cores)) for number, node in nodes_by_id.items()}
        self.groups = tuple(group for number, node in nodes_by_id.items() for group in _groups(number, node))
        self.caches = {
            node: tuple(dict.fromkeys(group.cache for group in self.groups if group.node == node))
            for node in nodes_by_id
        }
        self.cpus = union(self.nodes.values())
        self.reserved = mask_of(topology.reserved_cpus)
        self.pinnable, self.sharable = self._divide(topology.pool_sizes or sizes or PoolSizes())
        self.memory: dict[tuple[int, int], int] = {}
        for number, node in nodes_by_id.items():
            self.memory |= {(number, pages.size_kb): pages.kilobytes for pages in node.huge_pages}
            in_huge_pages = sum(pages.kilobytes for pages in node.huge_pages)
            self.memory[number, ORDINARY_PAGES] = node.memory_mb * 1024 - in_huge_pages
        self.huge_kb = sum(kilobytes for (_, size), kilobytes in self.memory.items() if size)
        self.devices = tuple(devices_of(topology))

    def matching_cpus(self, core_type: CoreType | None, mhz: int) -> int:
        if not (core_type or mhz):
            return self.cpus
        return union(group.cpus for group in self.groups if core_type in (None, group.type) and group.mhz >= mhz)

    def has_memory(self, node: int) -> bool:
        return any(kilobytes for (number, _), kilobytes in self.memory.items() if number == node)

    def keep_only_whole_cores(self, cpus: int) -> int:
        """Return those of `cpus` whose sibling threads are all in `cpus` too."""
        return union(core for group in self.groups if group.cpus & cpus for core in group.cores if core & cpus == core)

    def _divide(self, sizes: PoolSizes) -> tuple[int, int]:
        """Return the masks of the pinnable CPUs and of the sharable CPUs."""
        usable = self.cpus & ~self.reserved
        if sizes.exclusive is None and sizes.shared is None:
            return usable, usable
        # Take a core from each node in turn, so that the pinnable and the sharable CPUs both span every node, and at
        # most one core is split between the two sets.
        cores = (
            sorted(core for group in self.groups if group.node == node for core in group.cores) for node in self.nodes
        )
        # Partly reserved cores sort first, so that their other threads become sharable rather than pinnable.
        interleaved = sorted(filter(None, chain(*zip_longest(*cores))), key=lambda core: not core & self.reserved)
        order = [cpu for core in interleaved for cpu in bits(core & usable)]
        shared_count = max(0, len(order) - (sizes.exclusive or 0)) if sizes.shared is None else sizes.shared
        # The sharable CPUs come from the start of the order, and the pinnable CPUs from its end.
        rest_from_end = order[shared_count:][::-1]
        return union(rest_from_end[: sizes.exclusive]), union(order[:shared_count])


topology_masks = functools.lru_cache(maxsize=4096)(HostTopologyMasks)


def node_id(node: NumaNode, position: int) -> int:
    return position if node.id is None else node.id


def devices_of(topology: Topology) -> Iterator[HostDevice]:
    """Yield each device of the host. A device without an `id` is named after its model and number, as in `a100/0`."""
    count_by_model: Counter[str] = Counter()
    for position, node in enumerate(topology.numa):
        for device in node.devices:
            for _ in range(device.count):
                name = device.id or f"{device.model}/{count_by_model[device.model]}"
                yield HostDevice(name, device.model, node_id(node, position))
                count_by_model[device.model] += 1


def _groups(number: int, node: NumaNode) -> Iterator[CoreGroup]:
    """Group a NUMA node's cores. A node that lists no cache clusters counts as one cluster."""
    clusters = [mask_of(cluster) for cluster in node.cache_clusters] or [mask_of(chain(*node.cores))]
    kind_of = {cpu: kind for kind in node.cpu_kinds for cpu in kind.cpus}
    cores_by_properties: dict[tuple[int, CoreType, int, int], list[int]] = {}
    for threads in sorted(node.cores, key=min):
        core, kind = mask_of(threads), kind_of.get(threads[0], CpuKind(()))
        cache = next(cluster for cluster in clusters if cluster & core)
        cores_by_properties.setdefault((cache, kind.type, kind.mhz, len(threads)), []).append(core)
    for properties, cores in cores_by_properties.items():
        yield CoreGroup(number, *properties, tuple(cores), union(cores))
