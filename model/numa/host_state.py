"""What is left of a machine. The worker, the claim and the audit all judge a node by this."""

import functools
import math
from collections.abc import Hashable, Iterator, Mapping

import msgspec

from shardsched.model.fleet import Node, NodeUsage, Selection
from shardsched.model.numa.assignment import ORDINARY_PAGES, Assignment, NumaUsage
from shardsched.model.numa.cpu_lists import to_list
from shardsched.model.numa.machine import HostTopologyMasks, topology_masks
from shardsched.model.numa.shared_cpus import SharedCpuDemand, covers
from shardsched.model.numa.topology import MEMORY, VCPU, WHOLE_DEVICE, PoolSizes
from shardsched.model.request import Request


class HostNumaState:
    """Unchangeable. `plain` is the VCPU that is in no pool, of which a shared or reserved CPU serves `ratio`.

    The shared set is never stored: it is whatever may be shared and is not pinned, so the two cannot overlap.
    """

    def __init__(self, machine: HostTopologyMasks, taken: NumaUsage, plain: int, ratio: float) -> None:
        self.machine, self.taken, self.plain, self.ratio = machine, taken, plain, ratio
        self.free = machine.pinnable & ~taken.pinned
        self.shared = machine.sharable & ~taken.pinned
        self.memory = dict(machine.memory)
        for key, kilobytes in taken.memory:
            self.memory[key] = self.memory.get(key, 0) - kilobytes
        self.devices = {device.id: WHOLE_DEVICE for device in machine.devices}
        for device, milli in taken.devices:
            self.devices[device] = self.devices.get(device, 0) - milli
        self.system_free = self._serves(machine.reserved.bit_count()) - taken.system
        self.unpromised = self.shared.bit_count() - sum(count for _, count in taken.shared)
        self.breaches = tuple(self._breaches())

    @property
    def plain_free(self) -> float:
        """How much more plain VCPU the shared set can serve. A topology that lists no cores sets no bound."""
        return self._serves(self.unpromised) - self.plain if self.machine.cpus else math.inf

    @functools.cached_property
    def whole_cores(self) -> list[list[int]]:
        """For each of the machine's groups, the cores that are free to pin in all their threads."""
        free = self.free
        return [[core for core in group.cores if core & free == core] for group in self.machine.groups]

    @functools.cached_property
    def in_whole_cores(self) -> int:
        return sum(map(sum, self.whole_cores))

    @functools.cached_property
    def likeness(self) -> Hashable:
        """Equal for two rooms that can take the same requests, although other cores or devices may be free."""
        machine, taken = self.machine, self.taken
        cpus = tuple(
            (len(whole), (group.cpus & self.free).bit_count(), (group.cpus & self.shared).bit_count())
            for group, whole in zip(machine.groups, self.whole_cores, strict=True)
        )
        devices = tuple(sorted((each.model, each.node, self.devices[each.id]) for each in machine.devices))
        return _Likeness(
            (machine, cpus, devices, taken.shared, taken.system, taken.memory, self.plain, self.ratio, self.breaches)
        )

    @functools.cached_property
    def spare_cpus(self) -> int:
        """The most CPUs that can still be pinned."""
        owed = sum(count for _, count in self.guarantees())
        return max(0, min(self.free.bit_count(), (self.free | self.shared).bit_count() - owed))

    def unpromised_on(self, node: int) -> int:
        """How many of a node's CPUs are neither pinned nor owed to the shared pools that are kept to it."""
        cpus = self.machine.nodes[node]
        promised = sum(count for mask, count in self.taken.shared if mask & cpus == mask)
        return (cpus & (self.free | self.shared)).bit_count() - promised

    def pinnable_on(self, node: int, among: int) -> int:
        return max(0, min((self.machine.nodes[node] & among).bit_count(), self.unpromised_on(node)))

    def guarantees(self, more_plain: int = 0) -> list[SharedCpuDemand]:
        """What the shared set owes its users."""
        sharable = self.machine.sharable
        owed = [(mask & sharable, count) for mask, count in self.taken.shared]
        if self.machine.cpus and (plain := self.plain + more_plain):
            owed.append((sharable, math.ceil(round(plain / self.ratio, 6))))
        return owed

    def after(self, assignment: Assignment | None, more_plain: int = 0) -> "HostNumaState":
        taken = self.taken.plus(assignment) if assignment else self.taken
        return _room(self.machine, taken, self.plain + more_plain, self.ratio)

    def _serves(self, cpus: int) -> int:
        return math.floor(round(cpus * self.ratio, 6))

    def _breaches(self) -> Iterator[str]:
        machine, taken = self.machine, self.taken
        if len(taken.layers) > 1:
            yield f"has given the CPUs {to_list(taken.layers[1])} to more than one exclusive pool"
        if astray := taken.pinned & (machine.reserved | ~machine.cpus):
            yield f"has exclusive pools on the CPUs {to_list(astray)}, which are reserved or missing"
        if not covers(self.shared, owed := self.guarantees()):
            total = sum(count for _, count in owed)
            yield f"has guaranteed {total} shared CPUs, which its shared set ({to_list(self.shared)}) cannot supply"
        if self.system_free < 0:
            yield f"has {taken.system} VCPU of system pools on {machine.reserved.bit_count()} reserved CPUs"
        for (node, size), left in self.memory.items():
            if left < 0:
                yield f"is short of {in_pages(-left, size)} on NUMA node {node}"
        for device, left in self.devices.items():
            if left < 0:
                yield f"has given out {-left} thousandths more of the device {device} than it has"


class _Likeness(msgspec.Struct, frozen=True, cache_hash=True):
    parts: tuple[Hashable, ...]


_room = functools.lru_cache(maxsize=16_384)(HostNumaState)


def numa_state_of(node: Node, usage: NodeUsage, sizes: PoolSizes | None) -> HostNumaState | None:
    """`sizes` are the shard's. None if the node reports no topology."""
    if node.topology is None:
        return None
    ratio = node.resources[VCPU].allocation_ratio if VCPU in node.resources else 1.0
    plain = max(0, usage.used.get(VCPU, 0) - usage.taken.pooled)
    return _room(topology_masks(node.topology, sizes), usage.taken, plain, ratio)


def ordinary_memory_free(node: Node, usage: NodeUsage) -> float:
    """Of the host's MEMORY_MB, what is left outside huge pages, which only those who ask for them can use."""
    resource = node.resources.get(MEMORY)
    if resource is None or node.topology is None or not (huge_kb := topology_masks(node.topology, None).huge_kb):
        return math.inf
    capacity = max(0.0, resource.capacity - huge_kb / 1024 * resource.allocation_ratio)
    in_huge_pages = sum(kilobytes for (_, size), kilobytes in usage.taken.memory if size) / 1024
    return capacity - (usage.used.get(MEMORY, 0) - in_huge_pages)


def breaches(node: Node, usage: NodeUsage, sizes: PoolSizes | None = None) -> tuple[str, ...]:
    """Each way in which the node holds more than its parts allow, as the end of a sentence about the host."""
    room = numa_state_of(node, usage, sizes)
    if room is None:
        return ()
    if (left := ordinary_memory_free(node, usage)) < 0:
        return (*room.breaches, f"is short of {math.ceil(-left)} MB of memory outside its huge pages")
    return room.breaches


def admits(pick: Selection, usage: NodeUsage, resources: Mapping[str, int]) -> bool:
    """Whether the pick still fits its node's parts, and the shared CPUs that it names are still shared."""
    after = NodeUsage(dict(usage.used), taken=usage.taken)
    after.add(resources)
    after.assign(pick.assignment)
    pools = pick.assignment.pools if pick.assignment else ()
    if any(pool.cpus & usage.taken.pinned for pool in pools):
        return False
    return not breaches(pick.node, after, pick.pool_sizes)


def in_words(taken: NumaUsage) -> str:
    parts = [f"the CPUs {to_list(layer)}" for layer in taken.layers]
    parts += [f"{count} shared CPUs within {to_list(mask)}" for mask, count in taken.shared]
    parts += [f"{taken.pooled} VCPU in pools"] if taken.pooled else []
    parts += [f"{in_pages(kilobytes, size)} on NUMA node {node}" for (node, size), kilobytes in taken.memory]
    parts += [f"{milli} thousandths of {device}" for device, milli in taken.devices]
    parts += [f"{count} of the guest {guest}" for guest, count in taken.guests]
    return ", ".join(parts) or "nothing"


def in_pages(kilobytes: int, size: int) -> str:
    return f"{kilobytes // size} huge pages of {size} kB" if size else f"{kilobytes // 1024} MB of memory"


def free_amounts(node: Node, usage: NodeUsage) -> dict[str, int]:
    return {name: resource.capacity - usage.unavailable(name) for name, resource in node.resources.items()}


def huge_kb(request: Request) -> int:
    return request.memory.huge_pages.kilobytes if request.memory and request.memory.huge_pages else 0


def by_page_size(request: Request) -> tuple[tuple[int, int], ...]:
    """The kilobytes of an instance's memory in each size of page, with the huge ones first."""
    pages = request.memory.huge_pages if request.memory else None
    amounts = [(pages.size_kb, pages.kilobytes)] if pages else []
    ordinary = (request.resources.get(MEMORY, 0) * 1024 - huge_kb(request)) // 1024 * 1024
    return (*amounts, (ORDINARY_PAGES, ordinary)) if ordinary else tuple(amounts)
