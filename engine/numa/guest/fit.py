"""Fits a guest onto the first host NUMA cells that satisfy it, trying them in the same order as nova-compute."""

import functools
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from shardsched.engine.numa.guest.cells import fit_cell, with_page_size
from shardsched.engine.numa.guest.pci import allocate_pci_devices
from shardsched.engine.numa.partitions import SearchBudget, SearchBudgetExhausted
from shardsched.model.numa.guest import Guest, HostCell, HostNumaReport, Networks

_MAX_REASONS = 4


@functools.lru_cache(maxsize=16_384)
def fit_guest(report: HostNumaReport, guest: Guest) -> HostNumaReport | str:
    """Return the host's NUMA report with the guest added, or the reason why the guest does not fit.

    A reason follows the host's name in a message, as in "needs 2 NUMA nodes and reports 1".
    """
    if not guest.cells:
        pools = allocate_pci_devices(report, guest)
        return pools if isinstance(pools, str) else replace(report, pools=pools)
    if len(report.cells) < len(guest.cells):
        return f"needs {len(guest.cells)} NUMA nodes and reports {len(report.cells)}"
    reasons: dict[str, None] = {}
    try:
        for host_cells in _cell_choices(report, guest, reasons):
            by_id = {cell.id: cell for cell in host_cells}
            pools = _remote_network(report, guest.networks, host_cells) or allocate_pci_devices(report, guest, by_id)
            if not isinstance(pools, str):
                return replace(report, cells=tuple(by_id.get(cell.id, cell) for cell in report.cells), pools=pools)
            reasons[f"on NUMA node {'+'.join(map(str, sorted(by_id)))} {pools}"] = None
    except SearchBudgetExhausted:
        return "has too many ways to fit the guest to try them all"
    return ", and ".join(sorted(reasons)[:_MAX_REASONS])


def _cell_choices(report: HostNumaReport, guest: Guest, reasons: dict[str, None]) -> Iterator[tuple[HostCell, ...]]:
    """Yield each distinct set of host cells that can hold the guest's cells, with the guest's usage added."""
    order = _ordered_cells(report, guest)
    budget = SearchBudget()
    tried: set[frozenset[int]] = set()
    cells = list(guest.cells)
    ratios = (report.cpu_ratio, report.ram_ratio) if guest.applies_ratios else None

    @functools.cache
    def fit_at(host: HostCell, position: int) -> HostCell | str:
        emulators = int(guest.isolates_emulator and not position)
        # nova-compute keeps the first page size that it finds for a cell, even if that fit then fails.
        cells[position] = with_page_size(host, cells[position])
        return fit_cell(host, cells[position], emulators, ratios)

    def extend(host_cells: tuple[HostCell, ...], taken: frozenset[int]) -> Iterator[tuple[HostCell, ...]]:
        if len(host_cells) == len(guest.cells):
            yield host_cells
            return
        budget.spend()
        for host in order:
            if host.id in taken or (extended := taken | {host.id}) in tried:
                continue
            if isinstance(after := fit_at(host, len(host_cells)), str):
                reasons[f"on NUMA node {host.id} {after}"] = None
            else:
                tried.add(extended)
                yield from extend((*host_cells, after), extended)

    return extend((), frozenset())


def _ordered_cells(report: HostNumaReport, guest: Guest) -> Sequence[HostCell]:
    """Order the host cells as nova-compute does: by free devices, then by CPUs, then by memory.

    Cells with devices come first for a guest that requests devices, and last for any other guest.
    """
    if len(report.cells) == len(guest.cells):
        return report.cells
    pins = guest.cells[0].dedicated_cpus is not None
    sign = 1 if guest.packs_cells else -1

    def rank(cell: HostCell) -> tuple[int, int, int]:
        devices = sum(pool.free for pool in report.pools if pool.cell == cell.id)
        cpus = cell.free_cpus.bit_count() if pins else -cell.shared_used
        return -devices if guest.devices else devices, sign * cpus, sign * (cell.memory_mb - cell.memory_used)

    return sorted(report.cells, key=rank)


def _remote_network(report: HostNumaReport, networks: Networks, host_cells: Sequence[HostCell]) -> str | None:
    """Return a reason if a requested network is attached only to other cells. Unattached networks suit any cell."""
    for name in networks.physical:
        if _is_only_on_other_cells([cell.id for cell in report.cells if name in cell.networks.physical], host_cells):
            return f"is far from the physical network {name}"
    if networks.tunneled and _is_only_on_other_cells(
        [cell.id for cell in report.cells if cell.networks.tunneled], host_cells
    ):
        return "is far from the tunneled networks"
    return None


def _is_only_on_other_cells(ids: Sequence[int], host_cells: Sequence[HostCell]) -> bool:
    return bool(ids) and all(cell.id not in ids for cell in host_cells)
