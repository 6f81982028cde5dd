"""From a row of `compute_nodes` to the node's NUMA cells and PCI pools, as its compute last reported them."""

from collections.abc import Mapping
from typing import Any, Final

import msgspec

from shardsched.adapters.nova.mirror.node_attributes import ratio
from shardsched.adapters.nova.request_spec.guest import networks_of, tags_of
from shardsched.adapters.nova.rpc.objects import NetworkMetadata, unwrap
from shardsched.model.numa.cpu_lists import mask_of
from shardsched.model.numa.guest import HostCell, HostNumaReport, PagePool, PciPool

NO_REPORT: Final = HostNumaReport()


class _Pages(msgspec.Struct):
    size_kb: int
    total: int
    used: int = 0
    reserved: int = 0


class _Cell(msgspec.Struct):
    id: int
    memory: int
    cpuset: list[int] = []
    pcpuset: list[int] = []
    pinned_cpus: list[int] = []
    siblings: list[list[int]] = []
    cpu_usage: int = 0
    memory_usage: int = 0
    mempages: list[_Pages] = []
    socket: int | None = None
    network_metadata: NetworkMetadata = NetworkMetadata()


def report_of(row: Mapping[str, Any]) -> HostNumaReport:
    """A column that cannot be read reports nothing, so the node takes no guest that needs it."""
    cells, pools = _cells(row["numa_topology"]), _pools(row["pci_stats"])
    if not cells and not pools:
        return NO_REPORT
    return HostNumaReport(cells, pools, ratio(row, "cpu_allocation_ratio"), ratio(row, "ram_allocation_ratio"))


def _cells(text: str | None) -> tuple[HostCell, ...]:
    try:
        listed = unwrap(msgspec.json.decode(text))["cells"] if text else []
        return tuple(map(_cell, msgspec.convert(listed, list[_Cell], strict=False)))
    except (msgspec.DecodeError, KeyError, TypeError, ValueError):
        return ()


def _cell(cell: _Cell) -> HostCell:
    pages = (PagePool(it.size_kb, it.total, it.total - it.used - it.reserved) for it in cell.mempages if it.size_kb > 0)
    return HostCell(
        cell.id,
        cell.memory,
        shared=mask_of(cell.cpuset),
        dedicated=mask_of(cell.pcpuset),
        cores=tuple(map(mask_of, cell.siblings)),
        pinned=mask_of(cell.pinned_cpus),
        shared_used=cell.cpu_usage,
        memory_used=cell.memory_usage,
        pages=tuple(sorted(pages, key=lambda each: each.size_kb)),
        socket=cell.socket,
        networks=networks_of(cell.network_metadata),
    )


def _pools(text: str | None) -> tuple[PciPool, ...]:
    try:
        stored = unwrap(msgspec.json.decode(text)) if text else []
        pools = [_pool(pool) for pool in (stored if isinstance(stored, list) else stored.get("objects", ()))]
    except (msgspec.DecodeError, AttributeError, KeyError, TypeError, ValueError):
        return ()
    # A compute draws first on the pools that have the fewest tags.
    return tuple(sorted(pools, key=lambda pool: len(pool.tags)))


def _pool(pool: Mapping[str, Any]) -> PciPool:
    own = {key: value for key, value in pool.items() if key not in ("count", "numa_node", "tags")}
    cell = None if "numa_node" not in pool else int(pool["numa_node"])
    return PciPool(max(0, int(pool["count"])), tags_of(own | pool.get("tags", {})), cell)
