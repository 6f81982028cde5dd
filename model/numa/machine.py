"""A topology as masks, worked out once for all hosts of its kind."""

import functools
from collections import Counter
from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import NamedTuple

from shardsched.model.numa.assignment import ORDINARY_PAGES
from shardsched.model.numa.cpu_lists import bits, mask_of, union
from shardsched.model.numa.topology import CoreType, CpuKind, NumaNode, PoolSizes, Topology


class CoreGroup(NamedTuple):
    """Cores that no request can tell apart. Each of `cores` is a mask of `threads` CPUs."""

    node: int
    cache: int
    type: CoreType
    mhz: int
    threads: int
    cores: tuple[int, ...]
    cpus: int


class HostDevice(NamedTuple):
    id: str
    model: str
    node: int


class HostTopologyMasks:
    """Unless the sizes of the pools are fixed, every CPU that is not reserved is both `pinnable` and `sharable`.

    `nodes` has each NUMA node's CPUs, and `memory` the kilobytes of each node and size of page.
    """

    def __init__(self, topology: Topology, sizes: PoolSizes | None) -> None:
        numbered = {node_id(node, position): node for position, node in enumerate(topology.numa)}
        self.nodes = {number: mask_of(chain(*node.cores)) for number, node in numbered.items()}
        self.groups = tuple(group for number, node in numbered.items() for group in _groups(number, node))
        self.caches = {
            number: tuple(dict.fromkeys(group.cache for group in self.groups if group.node == number))
            for number in numbered
        }
        self.cpus = union(self.nodes.values())
        self.reserved = mask_of(topology.reserved_cpus)
        self.pinnable, self.sharable = self._divide(topology.pool_sizes or sizes or PoolSizes())
        self.memory: dict[tuple[int, int], int] = {}
        for number, node in numbered.items():
            self.memory |= {(number, pages.size_kb): pages.kilobytes for pages in node.huge_pages}
            self.memory[number, ORDINARY_PAGES] = node.memory_mb * 1024 - sum(p.kilobytes for p in node.huge_pages)
        self.huge_kb = sum(kilobytes for (_, size), kilobytes in self.memory.items() if size)
        self.devices = tuple(device_slots(topology))

    def cpus_that_are(self, core_type: CoreType | None, mhz: int) -> int:
        if not (core_type or mhz):
            return self.cpus
        return union(group.cpus for group in self.groups if core_type in (None, group.type) and group.mhz >= mhz)

    def has_memory(self, node: int) -> bool:
        return any(kilobytes for (number, _), kilobytes in self.memory.items() if number == node)

    def in_whole_cores(self, cpus: int) -> int:
        """Those of the CPUs whose siblings are all among them too."""
        return union(core for group in self.groups if group.cpus & cpus for core in group.cores if core & cpus == core)

    def _divide(self, sizes: PoolSizes) -> tuple[int, int]:
        usable = self.cpus & ~self.reserved
        if sizes.exclusive is None and sizes.shared is None:
            return usable, usable
        # A core from each node in turn, so that both sets are on every node and at most one core is split.
        cores = (sorted(core for g in self.groups if g.node == node for core in g.cores) for node in self.nodes)
        dealt = sorted(filter(None, chain(*zip_longest(*cores))), key=lambda core: not core & self.reserved)
        order = [cpu for core in dealt for cpu in bits(core & usable)]
        shared = max(0, len(order) - (sizes.exclusive or 0)) if sizes.shared is None else sizes.shared
        return union(order[shared:][::-1][: sizes.exclusive]), union(order[:shared])


topology_masks = functools.lru_cache(maxsize=4096)(HostTopologyMasks)


def node_id(node: NumaNode, position: int) -> int:
    return position if node.id is None else node.id


def device_slots(topology: Topology) -> Iterator[HostDevice]:
    numbered: Counter[str] = Counter()
    for position, node in enumerate(topology.numa):
        for device in node.devices:
            for _ in range(device.count):
                yield HostDevice(
                    device.id or f"{device.model}/{numbered[device.model]}", device.model, node_id(node, position)
                )
                numbered[device.model] += 1


def _groups(number: int, node: NumaNode) -> Iterator[CoreGroup]:
    """A node that lists no cache clusters is one."""
    clusters = [mask_of(cluster) for cluster in node.cache_clusters] or [mask_of(chain(*node.cores))]
    kind_of = {cpu: kind for kind in node.cpu_kinds for cpu in kind.cpus}
    alike: dict[tuple[int, CoreType, int, int], list[int]] = {}
    for threads in sorted(node.cores, key=min):
        core, kind = mask_of(threads), kind_of.get(threads[0], CpuKind(()))
        cache = next(cluster for cluster in clusters if cluster & core)
        alike.setdefault((cache, kind.type, kind.mhz, len(threads)), []).append(core)
    for traits, cores in alike.items():
        yield CoreGroup(number, *traits, tuple(cores), union(cores))
