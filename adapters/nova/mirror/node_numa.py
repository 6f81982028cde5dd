"""Parses the NUMA cells and PCI device pools that nova-compute reports in a `compute_nodes` row."""

from collections.abc import Mapping
from typing import Any, Final

import msgspec

from shardsched.adapters.nova.mirror.node_attributes import allocation_ratio
from shardsched.adapters.nova.objects.request_spec import NetworkMetadata, unwrap
from shardsched.adapters.nova.request_spec.guest import networks_of, tags_of
from shardsched.model.numa.cpu_lists import mask_of
from shardsched.model.numa.guest import HostCell, HostNumaReport, PagePool, PciPool

NO_REPORT: Final = HostNumaReport()


class _NUMAPagesTopology(msgspec.Struct):
    size_kb: int
    total: int
    used: int = 0
    reserved: int = 0


class _NUMACell(msgspec.Struct):
    id: int
    memory: int
    cpuset: list[int] = []
    pcpuset: list[int] = []
    pinned_cpus: list[int] = []
    siblings: list[list[int]] = []
    cpu_usage: int = 0
    memory_usage: int = 0
    mempages: list[_NUMAPagesTopology] = []
    socket: int | None = None
    network_metadata: NetworkMetadata = NetworkMetadata()


def parse_numa_report(row: Mapping[str, Any]) -> HostNumaReport:
    """Parse the row. A malformed column counts as empty, as if the node had no NUMA cells or no PCI devices."""
    cells, pools = _parse_cells(row["numa_topology"]), _parse_pools(row["pci_stats"])
    if not cells and not pools:
        return NO_REPORT
    ratios = allocation_ratio(row, "cpu_allocation_ratio"), allocation_ratio(row, "ram_allocation_ratio")
    return HostNumaReport(cells, pools, *ratios)


def _parse_cells(text: str | None) -> tuple[HostCell, ...]:
    try:
        cells = unwrap(msgspec.json.decode(text))["cells"] if text else []
        return tuple(map(_convert_cell, msgspec.convert(cells, list[_NUMACell], strict=False)))
    except (msgspec.DecodeError, KeyError, TypeError, ValueError):
        return ()


def _convert_cell(cell: _NUMACell) -> HostCell:
    mempages = sorted((pages for pages in cell.mempages if pages.size_kb > 0), key=lambda pages: pages.size_kb)
    return HostCell(
        cell.id,
        cell.memory,
        shared_cpus=mask_of(cell.cpuset),
        dedicated_cpus=mask_of(cell.pcpuset),
        cores=tuple(map(mask_of, cell.siblings)),
        pinned=mask_of(cell.pinned_cpus),
        shared_used=cell.cpu_usage,
        memory_used=cell.memory_usage,
        pages=tuple(PagePool(it.size_kb, it.total, it.total - it.used - it.reserved, it.reserved) for it in mempages),
        socket=cell.socket,
        networks=networks_of(cell.network_metadata),
    )


def _parse_pools(text: str | None) -> tuple[PciPool, ...]:
    try:
        stored = unwrap(msgspec.json.decode(text)) if text else []
        pools = [_convert_pool(pool) for pool in (stored if isinstance(stored, list) else stored.get("objects", ()))]
    except (msgspec.DecodeError, AttributeError, KeyError, TypeError, ValueError):
        return ()
    # nova-compute allocates first from the pools with the fewest tags.
    return tuple(sorted(pools, key=lambda pool: len(pool.tags)))


def _convert_pool(pool: Mapping[str, Any]) -> PciPool:
    fields = {key: value for key, value in pool.items() if key not in ("count", "numa_node", "tags")}
    cell = int(pool["numa_node"]) if "numa_node" in pool else None
    return PciPool(max(0, int(pool["count"])), tags_of(fields | pool.get("tags", {})), cell)
