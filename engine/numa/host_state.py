"""Computes a NUMA host's free CPUs, memory and devices, for host selection, the claim transaction and the audit.

Sets of CPUs are bit masks. A CPU pool is a group of one instance's CPUs, and has one of three types. An exclusive pool
has pinned CPUs. A shared pool is guaranteed a number of CPUs from the host's shared set, whose CPUs are neither
reserved nor pinned. A system pool runs on the reserved CPUs.
"""

import functools
import math
from collections.abc import Hashable, Iterator, Mapping

import msgspec

from shardsched.model.hosts.fleet import Node, NodeUsage
from shardsched.model.hosts.plan import Selection
from shardsched.model.numa.assignment import ORDINARY_PAGES, Assignment, NumaUsage
from shardsched.model.numa.cpu_lists import format_mask
from shardsched.model.numa.guest import Guest, read_guest
from shardsched.model.numa.shared_cpus import SharedCpuDemand, can_supply
from shardsched.model.numa.topology import MEMORY, VCPU, WHOLE_DEVICE, PoolSizes
from shardsched.model.numa.topology_masks import HostTopologyMasks, topology_masks
from shardsched.model.requests.request import Request


class HostNumaState:
    """An immutable view of a host's free CPUs, memory and devices.

    `non_pool_vcpus` is the VCPU in use outside any CPU pool. A shared or reserved CPU supplies `cpu_ratio` VCPU.
    The shared set is never stored. It is computed as `masks.sharable` (the CPUs that shared pools may use) minus the
    pinned CPUs, so it never contains a pinned CPU.
    """

    def __init__(self, masks: HostTopologyMasks, numa_usage: NumaUsage, non_pool_vcpus: int, ratio: float) -> None:
        self.masks, self.numa_usage, self.non_pool_vcpus, self.cpu_ratio = masks, numa_usage, non_pool_vcpus, ratio
        self.free_cpus = masks.pinnable & ~numa_usage.pinned
        self.shared_cpus = masks.sharable & ~numa_usage.pinned
        self.free_memory = dict(masks.memory)
        for key, kilobytes in numa_usage.memory:
            self.free_memory[key] = self.free_memory.get(key, 0) - kilobytes
        self.free_devices = {device.id: WHOLE_DEVICE for device in masks.devices}
        for device, milli in numa_usage.devices:
            self.free_devices[device] = self.free_devices.get(device, 0) - milli
        self.free_system_vcpus = self._vcpu_of(masks.reserved.bit_count()) - numa_usage.system_vcpus
        self.unguaranteed_cpu_count = self.shared_cpus.bit_count() - sum(
            count for _, count in numa_usage.shared_demands
        )
        self.violations = tuple(self._find_violations())

    @property
    def free_non_pool_vcpus(self) -> float:
        """How much more non-pool VCPU the shared set can supply. A topology that lists no cores sets no limit."""
        return self._vcpu_of(self.unguaranteed_cpu_count) - self.non_pool_vcpus if self.masks.cpus else math.inf

    @functools.cached_property
    def free_cores_by_group(self) -> list[list[int]]:
        """For each group of interchangeable cores, the masks of the cores whose threads are all free to pin."""
        free = self.free_cpus
        return [[core for core in group.cores if core & free == core] for group in self.masks.groups]

    @functools.cached_property
    def free_cpus_in_whole_cores(self) -> int:
        """The mask of the free CPUs whose sibling threads are all free too."""
        return sum(map(sum, self.free_cores_by_group))

    @functools.cached_property
    def equivalence_key(self) -> Hashable:
        """Two states with equal keys fit the same requests. The key ignores exactly which cores or devices are free."""
        masks, numa_usage = self.masks, self.numa_usage
        cpus = tuple(
            (len(whole), (group.cpus & self.free_cpus).bit_count(), (group.cpus & self.shared_cpus).bit_count())
            for group, whole in zip(masks.groups, self.free_cores_by_group, strict=True)
        )
        devices = tuple(sorted((device.model, device.node, self.free_devices[device.id]) for device in masks.devices))
        amounts = numa_usage.shared_demands, numa_usage.system_vcpus, numa_usage.memory, self.non_pool_vcpus
        return _EquivalenceKey((masks, cpus, devices, *amounts, self.cpu_ratio, self.violations))

    @functools.cached_property
    def spare_cpu_count(self) -> int:
        """The largest number of CPUs that can still be pinned."""
        demands = sum(count for _, count in self.shared_cpu_demands())
        return max(0, min(self.free_cpus.bit_count(), (self.free_cpus | self.shared_cpus).bit_count() - demands))

    def unguaranteed_cpu_count_on(self, numa_node: int) -> int:
        """Return how many of a NUMA node's CPUs are neither pinned nor guaranteed to that node's shared pools."""
        cpus = self.masks.nodes[numa_node]
        guaranteed = sum(count for mask, count in self.numa_usage.shared_demands if mask & cpus == mask)
        return (cpus & (self.free_cpus | self.shared_cpus)).bit_count() - guaranteed

    def pinnable_cpu_count_on(self, numa_node: int, cpus: int) -> int:
        """Return how many of the CPUs in the mask `cpus` can still be pinned on a NUMA node."""
        return max(0, min((self.masks.nodes[numa_node] & cpus).bit_count(), self.unguaranteed_cpu_count_on(numa_node)))

    def shared_cpu_demands(self, extra_vcpus: int = 0) -> list[SharedCpuDemand]:
        """Return (mask, count) pairs. For each pair, the shared set must supply `count` of the CPUs in `mask`."""
        sharable = self.masks.sharable
        demands = [(mask & sharable, count) for mask, count in self.numa_usage.shared_demands]
        if self.masks.cpus and (non_pool_vcpus := self.non_pool_vcpus + extra_vcpus):
            demands.append((sharable, math.ceil(round(non_pool_vcpus / self.cpu_ratio, 6))))
        return demands

    def with_assignment(self, assignment: Assignment | None, extra_vcpus: int = 0) -> "HostNumaState":
        numa_usage = self.numa_usage.plus(assignment) if assignment else self.numa_usage
        return _cached_state(self.masks, numa_usage, self.non_pool_vcpus + extra_vcpus, self.cpu_ratio)

    def _vcpu_of(self, cpu_count: int) -> int:
        return math.floor(round(cpu_count * self.cpu_ratio, 6))

    def _find_violations(self) -> Iterator[str]:
        masks, numa_usage = self.masks, self.numa_usage
        # `pinned_layers[1]` exists only if some CPUs are pinned by two or more claims, and is the mask of those CPUs.
        if len(numa_usage.pinned_layers) > 1:
            yield f"has given the CPUs {format_mask(numa_usage.pinned_layers[1])} to more than one exclusive pool"
        if invalid := numa_usage.pinned & (masks.reserved | ~masks.cpus):
            yield f"has exclusive pools on the CPUs {format_mask(invalid)}, which are reserved or missing"
        if not can_supply(self.shared_cpus, demands := self.shared_cpu_demands()):
            total, shared = sum(count for _, count in demands), format_mask(self.shared_cpus)
            yield f"has guaranteed {total} shared CPUs, which its shared set ({shared}) cannot supply"
        if self.free_system_vcpus < 0:
            yield f"has {numa_usage.system_vcpus} VCPU of system pools on {masks.reserved.bit_count()} reserved CPUs"
        for (node, size), free in self.free_memory.items():
            if free < 0:
                yield f"is short of {describe_memory(-free, size)} on NUMA node {node}"
        for device, free in self.free_devices.items():
            if free < 0:
                yield f"has allocated {-free} thousandths more of the device {device} than it has"


class _EquivalenceKey(msgspec.Struct, frozen=True, cache_hash=True):
    parts: tuple[Hashable, ...]


_cached_state = functools.lru_cache(maxsize=16_384)(HostNumaState)


def numa_state_of(node: Node, usage: NodeUsage, pool_sizes: PoolSizes | None) -> HostNumaState | None:
    """Return the node's state, or None if it reports no topology.

    `pool_sizes` is the shard's setting that divides each host's CPUs between all exclusive and all shared pools.
    """
    if node.topology is None:
        return None
    ratio = node.resources[VCPU].allocation_ratio if VCPU in node.resources else 1.0
    non_pool_vcpus = max(0, usage.used.get(VCPU, 0) - usage.numa.pool_vcpus)
    return _cached_state(topology_masks(node.topology, pool_sizes), usage.numa, non_pool_vcpus, ratio)


def ordinary_memory_free(node: Node, usage: NodeUsage) -> float:
    """Return the free MEMORY_MB outside huge pages. Only a request that asks for huge pages can use those pages."""
    resource = node.resources.get(MEMORY)
    if resource is None or node.topology is None or not (huge_kb := topology_masks(node.topology, None).huge_kb):
        return math.inf
    capacity = max(0.0, resource.capacity - huge_kb / 1024 * resource.allocation_ratio)
    in_huge_pages = sum(kilobytes for (_, size), kilobytes in usage.numa.memory if size) / 1024
    return capacity - (usage.used.get(MEMORY, 0) - in_huge_pages)


def violations(node: Node, usage: NodeUsage, pool_sizes: PoolSizes | None = None) -> tuple[str, ...]:
    """Describe each way in which the node's usage exceeds its topology. Each text completes "the host X ..."."""
    if (state := numa_state_of(node, usage, pool_sizes)) is None:
        return ()
    if (free := ordinary_memory_free(node, usage)) < 0:
        return (*state.violations, f"is short of {math.ceil(-free)} MB of memory outside its huge pages")
    return state.violations


def selection_fits(selection: Selection, usage: NodeUsage, resources: Mapping[str, int]) -> bool:
    """Return whether the selection still fits its node's topology, and no other claim has pinned one of its CPUs."""
    after = NodeUsage(dict(usage.used), numa=usage.numa)
    after.add(resources)
    after.assign(selection.assignment)
    pools = selection.assignment.pools if selection.assignment else ()
    if any(pool.cpus & usage.numa.pinned for pool in pools):
        return False
    return not violations(selection.node, after, selection.pool_sizes)


def describe_usage(numa_usage: NumaUsage) -> str:
    parts = [f"the CPUs {format_mask(layer)}" for layer in numa_usage.pinned_layers]
    parts += [f"{count} shared CPUs within {format_mask(mask)}" for mask, count in numa_usage.shared_demands]
    parts += [f"{numa_usage.pool_vcpus} VCPU in pools"] if numa_usage.pool_vcpus else []
    parts += [f"{describe_memory(kb, size)} on NUMA node {node}" for (node, size), kb in numa_usage.memory]
    parts += [f"{milli} thousandths of {device}" for device, milli in numa_usage.devices]
    parts += [f"{count} of {_describe_guest(read_guest(text))}" for text, count in numa_usage.guests]
    return ", ".join(parts) or "nothing"


def _describe_guest(guest: Guest) -> str:
    counts = {
        "NUMA cell": len(guest.cells),
        "dedicated CPU": sum(cell.dedicated_cpus or 0 for cell in guest.cells),
        "shared CPU": sum(cell.shared_cpus for cell in guest.cells),
        "PCI device": sum(request.count for request in guest.devices),
    }
    parts = [f"{count} {noun}{'' if count == 1 else 's'}" for noun, count in counts.items() if count]
    parts += [f"{sum(cell.memory_mb for cell in guest.cells)} MB of memory"] if guest.cells else []
    return f"the guest ({', '.join(parts)})"


def describe_memory(kilobytes: int, page_kb: int) -> str:
    return f"{kilobytes // page_kb} huge pages of {page_kb} kB" if page_kb else f"{kilobytes // 1024} MB of memory"


def free_amounts(node: Node, usage: NodeUsage) -> dict[str, int]:
    return {name: resource.capacity - usage.used_or_nominated(name) for name, resource in node.resources.items()}


def huge_kb(request: Request) -> int:
    """Return the kilobytes of the instance's memory that are in huge pages."""
    return request.memory.huge_pages.kilobytes if request.memory and request.memory.huge_pages else 0


def memory_by_page_size(request: Request) -> tuple[tuple[int, int], ...]:
    """Return the kilobytes of an instance's memory for each page size, with huge pages first."""
    pages = request.memory.huge_pages if request.memory else None
    amounts = [(pages.size_kb, pages.kilobytes)] if pages else []
    # Ordinary memory is rounded down to whole megabytes.
    ordinary = (request.resources.get(MEMORY, 0) * 1024 - huge_kb(request)) // 1024 * 1024
    return (*amounts, (ORDINARY_PAGES, ordinary)) if ordinary else tuple(amounts)
