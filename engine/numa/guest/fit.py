"""Fits a Nova instance (a guest) onto a host's NUMA cells. It tries the cells in the same order as nova-compute."""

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

    A reason is a phrase such as "needs 2 NUMA nodes and reports 1". Messages put it after the host's name.
    """
    if not guest.cells:
        pci_pools = allocate_pci_devices(report, guest)
        return pci_pools if isinstance(pci_pools, str) else replace(report, pools=pci_pools)
    if len(report.cells) < len(guest.cells):
        return f"needs {len(guest.cells)} NUMA nodes and reports {len(report.cells)}"
    reasons: dict[str, None] = {}  # A dict serves as an ordered set.
    try:
        for host_cells in _cell_choices(report, guest, reasons):
            by_id = {cell.id: cell for cell in host_cells}
            network_failure = _network_failure(report, guest.networks, host_cells)
            pools_or_reason = network_failure or allocate_pci_devices(report, guest, by_id)
            if not isinstance(pools_or_reason, str):
                cells = tuple(by_id.get(cell.id, cell) for cell in report.cells)
                return replace(report, cells=cells, pools=pools_or_reason)
            reasons[f"on NUMA node {'+'.join(map(str, sorted(by_id)))} {pools_or_reason}"] = None
    except SearchBudgetExhausted:
        return "has too many combinations of NUMA nodes to try them all"
    return ", and ".join(sorted(reasons)[:_MAX_REASONS])


def _cell_choices(report: HostNumaReport, guest: Guest, reasons: dict[str, None]) -> Iterator[tuple[HostCell, ...]]:
    """Yield each distinct set of host cells that can hold the guest's cells, with the guest's usage added.

    The reason for each cell that does not fit is added to `reasons`.
    """
    order = _ordered_cells(report, guest)
    budget = SearchBudget()
    tried: set[frozenset[int]] = set()
    guest_cells = list(guest.cells)
    ratios = (report.cpu_ratio, report.ram_ratio) if guest.applies_allocation_ratios else None

    @functools.cache
    def fit_at(host_cell: HostCell, position: int) -> HostCell | str:
        emulator_cpus = 1 if guest.isolates_emulator and position == 0 else 0
        # As in nova-compute, a guest cell keeps the first page size that is chosen for it, even if this fit then fails.
        guest_cells[position] = with_page_size(host_cell, guest_cells[position])
        return fit_cell(host_cell, guest_cells[position], emulator_cpus, ratios)

    def extend(host_cells: tuple[HostCell, ...], taken: frozenset[int]) -> Iterator[tuple[HostCell, ...]]:
        if len(host_cells) == len(guest.cells):
            yield host_cells
            return
        budget.spend()
        for host_cell in order:
            if host_cell.id in taken or (extended := taken | {host_cell.id}) in tried:
                continue
            if isinstance(cell_or_reason := fit_at(host_cell, len(host_cells)), str):
                reasons[f"on NUMA node {host_cell.id} {cell_or_reason}"] = None
            else:
                tried.add(extended)
                yield from extend((*host_cells, cell_or_reason), extended)

    return extend((), frozenset())


def _ordered_cells(report: HostNumaReport, guest: Guest) -> Sequence[HostCell]:
    """Order the host cells as nova-compute does: by free devices, then by CPUs, then by memory.

    Cells with devices come first for a guest that requests devices, and last for any other guest.
    """
    if len(report.cells) == len(guest.cells):
        return report.cells
    pins_cpus = guest.cells[0].dedicated_cpus is not None
    sign = 1 if guest.packs_cells else -1  # Packing tries the fullest cell first, and spreading tries the emptiest.

    def rank(cell: HostCell) -> tuple[int, int, int]:
        devices = sum(pool.free for pool in report.pools if pool.cell == cell.id)
        cpus = cell.free_cpus.bit_count() if pins_cpus else -cell.shared_used
        return -devices if guest.devices else devices, sign * cpus, sign * (cell.memory_mb - cell.memory_used)

    return sorted(report.cells, key=rank)


def _network_failure(report: HostNumaReport, networks: Networks, host_cells: Sequence[HostCell]) -> str | None:
    """Return a reason if a requested network is attached to some of the host's cells, but to none of `host_cells`."""
    for name in networks.physical:
        if _is_only_on_other_cells([cell.id for cell in report.cells if name in cell.networks.physical], host_cells):
            return f"is far from the physical network {name}"
    tunneled_ids = [cell.id for cell in report.cells if cell.networks.tunneled]
    if networks.tunneled and _is_only_on_other_cells(tunneled_ids, host_cells):
        return "is far from the tunneled networks"
    return None


def _is_only_on_other_cells(attached_ids: Sequence[int], host_cells: Sequence[HostCell]) -> bool:
    return bool(attached_ids) and all(cell.id not in attached_ids for cell in host_cells)
