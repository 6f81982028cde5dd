"""Validates a host's NUMA topology, and a request's CPU pools, memory policy and devices.

A CPU pool is a named set of an instance's CPUs. Its type is `exclusive` (pinned), `shared` or `system`.
"""

from collections.abc import Hashable, Iterable, Sequence
from itertools import chain

import msgspec

from shardsched.model import limits
from shardsched.model.errors import InvalidInput, Path, quoted
from shardsched.model.hosts.inventory import Host
from shardsched.model.numa import topology
from shardsched.model.numa.cpu_lists import format_mask, mask_of, parse_mask
from shardsched.model.numa.topology import MEMORY, VCPU, CpuPool, DevicesWanted, HugePages, NumaNode
from shardsched.model.numa.topology_masks import devices_of, node_id
from shardsched.model.requests.request import Request
from shardsched.model.text.names import check_count, check_name

_MAX_MHZ = 1_000_000
_CPU_CHOICE_FIELDS = ("same_cache", "near_devices", "core_type", "min_mhz")
_UNSUPPORTED_FIELDS_BY_POOL_TYPE = {
    "shared": ("spread", "siblings", "cpuset"),
    "system": ("spread", "siblings", "cpuset", *_CPU_CHOICE_FIELDS),
}
_POOL_WITH_DEFAULTS = CpuPool("", "shared", 0)


def check_topology(host: Host, path: Path) -> None:
    if not host.numa:
        for field in ("reserved_cpus", "pool_sizes"):
            if getattr(host, field):
                raise InvalidInput("this field needs `numa`, which lists the host's cores", (*path, field))
        return
    check_count(len(host.numa), limits.NUMA_NODES, "NUMA nodes per host", (*path, "numa"))
    cpus = 0  # A bit mask of the host's CPUs.
    for position, node in enumerate(host.numa):
        cpus |= _check_node(node, cpus, (*path, "numa", position))
    _check_unique((node_id(node, position) for position, node in enumerate(host.numa)), "NUMA node", (*path, "numa"))
    device_count = sum(device.count for node in host.numa for device in node.devices)
    check_count(device_count, limits.DEVICES, "devices per host", (*path, "numa"))
    _check_unique((device.id for device in devices_of(topology.Topology(host.numa))), "device", (*path, "numa"))
    reserved = _cpu_mask(host.reserved_cpus, 0, (*path, "reserved_cpus"))
    if unknown_cpus := reserved & ~cpus:
        raise InvalidInput(f"no core has the CPUs {format_mask(unknown_cpus)}", (*path, "reserved_cpus"))
    if sizes := host.pool_sizes:
        usable_count = (cpus & ~reserved).bit_count()
        check_range(sizes.shared, 0, usable_count, (*path, "pool_sizes", "shared"))
        check_range(sizes.exclusive, 0, usable_count - (sizes.shared or 0), (*path, "pool_sizes", "exclusive"))


def validate_and_derive_resources(request: Request) -> Request:
    """Validate CPU pools, memory and devices. Derive VCPU and MEMORY_MB from pools and huge pages, if omitted."""
    check_count(len(request.cpu_pools), limits.CPU_POOLS, "pools per instance", ("cpu_pools",))
    check_count(len(request.devices), limits.DEVICE_ENTRIES, "entries in `devices`", ("devices",))
    for index, pool in enumerate(request.cpu_pools):
        _check_pool(pool, bool(request.devices), ("cpu_pools", index))
    _check_unique((pool.name for pool in request.cpu_pools), "pool", ("cpu_pools",))
    for index, device_request in enumerate(request.devices):
        _check_devices(device_request, ("devices", index))
    resources, memory = dict(request.resources), request.memory
    if pool_cpus := sum(pool.cpus for pool in request.cpu_pools):
        _default_or_check_amount(resources, VCPU, pool_cpus, "pools")
    if memory and memory.huge_pages:
        pages = _with_page_count(memory.huge_pages, resources.get(MEMORY), ("memory", "huge_pages"))
        _default_or_check_amount(resources, MEMORY, _megabytes_rounded_up(pages.kilobytes), "huge pages")
        memory = msgspec.structs.replace(memory, huge_pages=pages)
    elif memory and not resources.get(MEMORY):
        raise InvalidInput(f"a memory policy needs some {MEMORY} in `resources`", ("memory",))
    return msgspec.structs.replace(request, resources=resources, memory=memory)


def check_adoption_fields(request: Request, *, already_running: bool) -> None:
    """Require `cpuset` and device `ids` when adopting (recording a running instance), and reject them otherwise."""
    pools = ((index, pool) for index, pool in enumerate(request.cpu_pools) if pool.type == "exclusive")
    adoption_fields = [(("cpu_pools", index, "cpuset"), pool.cpuset is not None) for index, pool in pools]
    adoption_fields += [(("devices", index, "ids"), bool(entry.ids)) for index, entry in enumerate(request.devices)]
    for path, is_given in adoption_fields:
        if is_given and not already_running:
            raise InvalidInput(
                "this field is only for adopting; otherwise the scheduler chooses CPUs and devices", path
            )
        if already_running and not is_given:
            raise InvalidInput("this field is required for adopting, to say what the instance already has", path)
    if already_running and adoption_fields and len(request.instances) > 1:
        raise InvalidInput("an instance with exclusive CPUs or devices must be adopted alone", ("instances",))


def _check_node(node: NumaNode, earlier_cpus: int, path: Path) -> int:
    """Validate a NUMA node, and return its CPUs as a bit mask. `earlier_cpus` has the CPUs of the previous nodes."""
    check_range(node.id, 0, limits.CPUS - 1, (*path, "id"))
    check_range(node.socket, 0, limits.CPUS - 1, (*path, "socket"))
    check_range(node.memory_mb, 0, limits.AMOUNT // 1024, (*path, "memory_mb"))
    cpus = _cpu_mask(list(chain(*node.cores)), earlier_cpus, (*path, "cores"))
    if not all(node.cores):
        raise InvalidInput("a core needs at least one CPU", (*path, "cores"))
    cores = [mask_of(core) for core in node.cores]
    clustered_cpus = _check_core_sets(node.cache_clusters, cores, (*path, "cache_clusters"))
    if node.cache_clusters and (unclustered_cpus := cpus & ~clustered_cpus):
        raise InvalidInput(f"no cluster has the CPUs {format_mask(unclustered_cpus)}", (*path, "cache_clusters"))
    _check_core_sets([kind.cpus for kind in node.cpu_kinds], cores, (*path, "cpu_kinds"))
    for index, kind in enumerate(node.cpu_kinds):
        check_range(kind.mhz, 0, _MAX_MHZ, (*path, "cpu_kinds", index, "mhz"))
    for index, pages in enumerate(node.huge_pages):
        if pages.count is None:
            raise InvalidInput("the field 'count' is missing", (*path, "huge_pages", index))
        _check_pages(pages, 0, (*path, "huge_pages", index))
    _check_unique((pages.size_kb for pages in node.huge_pages), "size", (*path, "huge_pages"))
    if (huge_kb := sum(pages.kilobytes for pages in node.huge_pages)) > node.memory_mb * 1024:
        huge_mb = _megabytes_rounded_up(huge_kb)
        cause = f"the huge pages total {huge_mb} MB, but memory_mb, which includes them, is {node.memory_mb}"
        raise InvalidInput(cause, (*path, "huge_pages"))
    for index, device in enumerate(node.devices):
        check_name(device.model, (*path, "devices", index, "model"))
        check_range(device.count, 1, limits.DEVICES, (*path, "devices", index, "count"))
        if device.id is not None:
            check_name(device.id, (*path, "devices", index, "id"))
            if device.count > 1:
                raise InvalidInput("a device with an `id` cannot have a `count` above 1", (*path, "devices", index))
    return cpus


def _check_core_sets(cpu_sets: Sequence[Sequence[int]], cores: Sequence[int], path: Path) -> int:
    """Check that each CPU set consists of whole cores of the node and that no core is in two sets.

    `cores` has a bit mask for each of the node's cores. Return the CPUs of all the sets as a bit mask.
    """
    seen = 0
    for index, cpu_set in enumerate(cpu_sets):
        cpus = _cpu_mask(cpu_set, seen, (*path, index))
        cpus_of_whole_cores = sum(core for core in cores if core & cpus == core)
        if other_cpus := cpus & ~cpus_of_whole_cores:
            raise InvalidInput(f"the CPUs {format_mask(other_cpus)} are not whole cores of this node", (*path, index))
        seen |= cpus
    return seen


def _cpu_mask(numbers: Sequence[int], earlier_cpus: int, path: Path) -> int:
    """Convert CPU numbers to a bit mask. Reject a CPU that is repeated or is already in the mask `earlier_cpus`."""
    seen = earlier_cpus
    for number in numbers:
        check_range(number, 0, limits.CPUS - 1, path)
        if seen >> number & 1:
            raise InvalidInput(f"the CPU {number} is listed twice", path)
        seen |= 1 << number
    return seen & ~earlier_cpus


def _check_pool(pool: CpuPool, has_devices: bool, path: Path) -> None:
    check_name(pool.name, (*path, "name"))
    check_range(pool.cpus, 1, limits.CPUS, (*path, "cpus"))
    check_range(pool.burst, pool.cpus, limits.CPUS, (*path, "burst"))
    for field in _UNSUPPORTED_FIELDS_BY_POOL_TYPE.get(pool.type, ()):
        if getattr(pool, field) != getattr(_POOL_WITH_DEFAULTS, field):
            raise InvalidInput(f"a {pool.type} pool cannot have this field", (*path, field))
    check_range(pool.spread, 1, min(pool.cpus, limits.NUMA_NODES), (*path, "spread"))
    check_range(pool.min_mhz.required, 1, _MAX_MHZ, (*path, "min_mhz", "required"))
    check_range(pool.min_mhz.preferred, pool.min_mhz.required or 1, _MAX_MHZ, (*path, "min_mhz", "preferred"))
    if len({pool.core_type.required, pool.core_type.preferred} - {None}) > 1:
        raise InvalidInput("one type is required, so another cannot be preferred", (*path, "core_type"))
    if pool.near_devices and not has_devices:
        raise InvalidInput("this field requires the request to have `devices`", (*path, "near_devices"))
    if pool.cpuset is not None and parse_mask(pool.cpuset, (*path, "cpuset")).bit_count() < pool.cpus:
        raise InvalidInput(f"{quoted(pool.cpuset)} has fewer than the pool's {pool.cpus} CPUs", (*path, "cpuset"))


def _check_devices(devices: DevicesWanted, path: Path) -> None:
    check_name(devices.model, (*path, "model"))
    check_range(devices.count, 1, limits.DEVICES, (*path, "count"))
    check_range(devices.milli, 1, topology.WHOLE_DEVICE, (*path, "milli"))
    _check_unique(devices.ids, "device", (*path, "ids"))
    if devices.ids and len(devices.ids) != devices.count:
        raise InvalidInput(f"the length of `ids` is {len(devices.ids)}, but `count` is {devices.count}", (*path, "ids"))


def _check_pages(pages: HugePages, min_count: int, path: Path) -> None:
    if not 8 <= pages.size_kb <= limits.AMOUNT or pages.size_kb.bit_count() != 1:
        cause = f"expected a power of two such as 2048 or 1048576, got {quoted(pages.size_kb)}"
        raise InvalidInput(cause, (*path, "size_kb"))
    check_range(pages.count, min_count, limits.AMOUNT // pages.size_kb, (*path, "count"))


def _with_page_count(pages: HugePages, megabytes: int | None, path: Path) -> HugePages:
    """Validate the huge pages. If their `count` is omitted, derive it from the request's `megabytes` of memory."""
    _check_pages(pages, 1, path)
    if pages.count is not None:
        return pages
    if not megabytes or megabytes * 1024 % pages.size_kb:
        raise InvalidInput(f"give the `count` of huge pages, or make {MEMORY} a whole number of such pages", path)
    return HugePages(pages.size_kb, megabytes * 1024 // pages.size_kb)


def _megabytes_rounded_up(kilobytes: int) -> int:
    return (kilobytes + 1023) // 1024


def _default_or_check_amount(resources: dict[str, int], name: str, amount: int, needed_by: str) -> None:
    """Set the resource class `name` to `amount` if the request omits the class. Reject a smaller amount."""
    if resources.setdefault(name, amount) < amount:
        cause = f"{resources[name]} is less than the {amount} that the {needed_by} need"
        raise InvalidInput(f"{cause}; raise it or leave it out", ("resources", name))


def check_range(number: int | None, minimum: int, maximum: int, path: Path) -> None:
    if number is not None and not minimum <= number <= maximum:
        raise InvalidInput(f"expected a whole number from {minimum} to {maximum:,}, got {quoted(number)}", path)


def _check_unique(values: Iterable[Hashable], noun: str, path: Path) -> None:
    seen = set()
    for value in values:
        if value in seen:
            raise InvalidInput(f"the {noun} {quoted(value)} is listed twice", path)
        seen.add(value)
