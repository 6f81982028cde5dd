"""A guest on a host: the first cells, in the host's own order, that have its CPUs, pages, devices and networks."""

import functools
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from shardsched.engine.numa.guest.cells import seated, with_page_size
from shardsched.engine.numa.guest.pci import drawn
from shardsched.engine.numa.partitions import SearchBudget, SearchBudgetExhausted
from shardsched.model.numa.guest import Guest, HostCell, HostNumaReport, Networks

_LACKS_TOLD = 4


@functools.lru_cache(maxsize=16_384)
def admitted(report: HostNumaReport, guest: Guest) -> HostNumaReport | str:
    """What the host would report with the guest on it, or what it lacks, as the end of a sentence about the host."""
    if not guest.cells:
        pools = drawn(report, guest)
        return pools if isinstance(pools, str) else replace(report, pools=pools)
    if len(report.cells) < len(guest.cells):
        return f"needs {len(guest.cells)} NUMA nodes and reports {len(report.cells)}"
    lacks: dict[str, None] = {}
    try:
        for chosen in _seatings(report, guest, lacks):
            by_id = {cell.id: cell for cell in chosen}
            pools = _far_network(report, guest.networks, chosen) or drawn(report, guest, by_id)
            if not isinstance(pools, str):
                return replace(report, cells=tuple(by_id.get(cell.id, cell) for cell in report.cells), pools=pools)
            lacks[f"on NUMA node {'+'.join(map(str, sorted(by_id)))} {pools}"] = None
    except SearchBudgetExhausted:
        return "has too many ways to seat the guest to try them all"
    return ", and ".join(sorted(lacks)[:_LACKS_TOLD])


def _seatings(report: HostNumaReport, guest: Guest, lacks: dict[str, None]) -> Iterator[tuple[HostCell, ...]]:
    """Each different set of the host's cells that can hold the guest's, as they would then be."""
    order, effort = _in_order(report, guest), SearchBudget()
    tried: set[frozenset[int]] = set()
    cells = list(guest.cells)

    @functools.cache
    def seat(host: HostCell, position: int) -> HostCell | str:
        emulators = int(guest.isolates_emulator and not position)
        # A compute keeps the first size of page that it finds for a cell, even if that seat fails for another reason.
        cells[position] = with_page_size(host, cells[position])
        return seated(host, cells[position], emulators, report if guest.limited else None)

    def extend(chosen: tuple[HostCell, ...], taken: frozenset[int]) -> Iterator[tuple[HostCell, ...]]:
        if len(chosen) == len(guest.cells):
            yield chosen
            return
        effort.spend()
        for host in order:
            if host.id in taken or (with_it := taken | {host.id}) in tried:
                continue
            if isinstance(after := seat(host, len(chosen)), str):
                lacks[f"on NUMA node {host.id} {after}"] = None
            else:
                tried.add(with_it)
                yield from extend((*chosen, after), with_it)

    return extend((), frozenset())


def _in_order(report: HostNumaReport, guest: Guest) -> Sequence[HostCell]:
    """Cells with devices are first for a guest that wants some, and last for any other. Then come CPUs and memory."""
    if len(report.cells) == len(guest.cells):
        return report.cells
    pins, sign = guest.cells[0].dedicated is not None, 1 if guest.packs else -1

    def rank(cell: HostCell) -> tuple[int, int, int]:
        devices = sum(pool.free for pool in report.pools if pool.cell == cell.id)
        cpus = cell.free.bit_count() if pins else -cell.shared_used
        return -devices if guest.devices else devices, sign * cpus, sign * (cell.memory_mb - cell.memory_used)

    return sorted(report.cells, key=rank)


def _far_network(report: HostNumaReport, wanted: Networks, chosen: Sequence[HostCell]) -> str | None:
    """A network that the host ties to no cell is near to all."""
    for name in wanted.physical:
        if _only_elsewhere([cell.id for cell in report.cells if name in cell.networks.physical], chosen):
            return f"is far from the physical network {name}"
    if wanted.tunneled and _only_elsewhere([cell.id for cell in report.cells if cell.networks.tunneled], chosen):
        return "is far from the tunneled networks"
    return None


def _only_elsewhere(ids: Sequence[int], chosen: Sequence[HostCell]) -> bool:
    return bool(ids) and all(cell.id not in ids for cell in chosen)
