"""Allocates the PCI devices of a Nova instance (a guest) from a host's PCI pools, as nova-compute does."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import zip_longest

from msgspec.structs import replace

from shardsched.engine.numa.partitions import splits
from shardsched.model.numa.guest import PROVIDER_TAG, Guest, GuestPciRequest, HostNumaReport, PciPool, Tags

# A device with one of these tags is only given to a request that names the tag.
_EXPLICIT_TAGS = (("dev_type", "type-pf"), ("dev_type", "vdpa"), ("remote_managed", "true"))
# These tags say where a device is, so they can differ even between devices of the same kind.
_IDENTITY_TAGS = (PROVIDER_TAG, "address", "parent_addr", "parent_ifname")
PciPools = tuple[PciPool, ...]


def allocate_pci_devices(report: HostNumaReport, guest: Guest, cells: Collection[int] = ()) -> PciPools | str:
    """Allocate the guest's devices. Return the updated pools, or the reason for failure.

    `cells` has the ids of the host's NUMA cells that the guest is placed on.
    """
    pools = list(report.pools)
    for wanted, providers in zip_longest(guest.devices, guest.providers[: len(guest.devices)]):
        usable = [index for index, pool in enumerate(pools) if any(_matches(pool, spec) for spec in wanted.specs)]
        if cells:
            usable = _apply_affinity(report, pools, usable, wanted, cells)
        not_requested = [tag for tag in _EXPLICIT_TAGS if all(tag not in spec for spec in wanted.specs)]
        usable = [index for index in usable if not any(tag in pools[index].tags for tag in not_requested)]
        if providers:
            # Placement has chosen a provider for each device. A pool is usable only if its provider was chosen, and
            # if the pool can supply all the devices that were assigned to that provider.
            count_by_provider = Counter(providers)
            count_by_pool = {index: count_by_provider[pools[index].provider] for index in usable}
            usable = [index for index in usable if 0 < count_by_pool[index] <= pools[index].free]
        free = [pools[index].free for index in usable]
        if (counts := next(splits(wanted.count, free), None)) is None:
            specs = " or ".join(",".join(f"{key}={value}" for key, value in spec) for spec in wanted.specs)
            return f"needs {wanted.count} of the PCI device {specs} and has {sum(free)} free"
        for index, count in zip(usable, counts, strict=True):
            taken = count_by_pool[index] if providers else count
            pools[index] = replace(pools[index], free=pools[index].free - taken)
    return tuple(pools)


def pools_by_provider(report: HostNumaReport) -> dict[str | None, PciPools]:
    """Return each resource provider's pools, without the tags that differ between devices of the same kind."""
    pools: dict[str | None, PciPools] = {}
    for pool in report.pools:
        provider = pool.provider
        common_tags = tuple(tag for tag in pool.tags if tag[0] not in _IDENTITY_TAGS)
        pools[provider] = (*pools.get(provider, ()), replace(pool, tags=common_tags))
    return pools


def _matches(pool: PciPool, spec: Tags) -> bool:
    tags = dict(pool.tags)
    return all(tags.get(key) == value for key, value in spec)


def _apply_affinity(
    report: HostNumaReport, pools: Sequence[PciPool], usable: list[int], wanted: GuestPciRequest, cells: Collection[int]
) -> list[int]:
    """Narrow `usable` (indexes into `pools`) to the pools that the PCI NUMA affinity policy allows for `cells`."""

    def pools_on(cell_ids: Collection[int | None]) -> list[int]:
        return [index for index in usable if pools[index].cell in cell_ids]

    def have_enough(indexes: list[int]) -> bool:
        return sum(pools[index].free for index in indexes) >= wanted.count

    if have_enough(local_pools := pools_on(cells)) or wanted.affinity == "required":
        return local_pools
    if wanted.affinity == "socket":
        sockets = {cell.socket for cell in report.cells if cell.id in cells}
        sockets_known = all(cell.socket is not None for cell in report.cells)
        return pools_on([cell.id for cell in report.cells if cell.socket in sockets]) if sockets_known else []
    if have_enough(local_or_unknown := pools_on([*cells, None])) or wanted.affinity == "legacy":
        return local_or_unknown
    # The policy is "preferred", so any pool will do, and the nearest come first.
    return [*local_or_unknown, *(index for index in usable if index not in local_or_unknown)]
