"""Drawing a guest's PCI devices from a host's pools."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import zip_longest

from msgspec.structs import replace

from shardsched.engine.numa.partitions import splits
from shardsched.model.numa.guest import Guest, GuestPciRequest, HostNumaReport, PciPool, Tags

# Only a request that names one of these gets a device that has it.
_ON_REQUEST = (("dev_type", "type-pf"), ("dev_type", "vdpa"), ("remote_managed", "true"))
_PROVIDER = "rp_uuid"


def drawn(report: HostNumaReport, guest: Guest, cells: Collection[int] = ()) -> tuple[PciPool, ...] | str:
    """The pools afterwards, or what they lack. `cells` are those that the guest is on, if it has any."""
    pools = list(report.pools)
    for wanted, providers in zip_longest(guest.devices, guest.providers[: len(guest.devices)]):
        usable = [index for index, pool in enumerate(pools) if any(_has(pool, spec) for spec in wanted.specs)]
        if cells:
            usable = _near(report, pools, usable, wanted, cells)
        unasked = [tag for tag in _ON_REQUEST if all(tag not in spec for spec in wanted.specs)]
        usable = [index for index in usable if not any(tag in pools[index].tags for tag in unasked)]
        if providers:
            shares = Counter(providers)
            of_each = {index: shares[dict(pools[index].tags).get(_PROVIDER)] for index in usable}
            usable = [index for index in usable if 0 < of_each[index] <= pools[index].free]
        free = [pools[index].free for index in usable]
        if (counts := next(splits(wanted.count, free), None)) is None:
            return f"needs {wanted.count} of the PCI device {_in_words(wanted)} and has {sum(free)} free"
        for index, count in zip(usable, counts, strict=True):
            pools[index] = replace(pools[index], free=pools[index].free - (of_each[index] if providers else count))
    return tuple(pools)


def _has(pool: PciPool, spec: Tags) -> bool:
    tags = dict(pool.tags)
    return all(tags.get(key) == value for key, value in spec)


def _near(
    report: HostNumaReport, pools: Sequence[PciPool], usable: list[int], wanted: GuestPciRequest, cells: Collection[int]
) -> list[int]:
    """The affinity policy says how far to look when the guest's own cells have too few."""

    def on(places: Collection[int | None]) -> list[int]:
        return [index for index in usable if pools[index].cell in places]

    def suffice(some: list[int]) -> bool:
        return sum(pools[index].free for index in some) >= wanted.count

    if suffice(own := on(cells)) or wanted.affinity == "required":
        return own
    if wanted.affinity == "socket":
        sockets = {cell.socket for cell in report.cells if cell.id in cells}
        known = all(cell.socket is not None for cell in report.cells)
        return on([cell.id for cell in report.cells if cell.socket in sockets]) if known else []
    if suffice(not_far := on([*cells, None])) or wanted.affinity == "legacy":
        return not_far
    return [*not_far, *(index for index in usable if index not in not_far)]


def _in_words(wanted: GuestPciRequest) -> str:
    return " or ".join(",".join(f"{key}={value}" for key, value in spec) for spec in wanted.specs)
