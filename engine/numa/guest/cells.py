"""Fits one NUMA cell of a Nova instance (a guest) onto one host NUMA cell, as nova-compute does."""

from itertools import islice

from msgspec.structs import replace

from shardsched.model.numa.cpu_lists import bits, union
from shardsched.model.numa.guest import ANY_PAGES, LARGE_PAGES, SMALL_PAGES, GuestCell, HostCell, PagePool


def fit_cell(host: HostCell, cell: GuestCell, emulator_cpus: int, ratios: tuple[float, float] | None) -> HostCell | str:
    """Return the host cell with the guest cell added, or the reason why it does not fit.

    `emulator_cpus` is the number of extra CPUs to pin for emulator threads. `ratios` are the CPU and RAM allocation
    ratios, or None if they do not apply.
    """
    if isinstance(pages := _page_pools_after(host, cell), str):
        return pages
    if cell.needs_free_memory and cell.memory_mb > (free := host.memory_mb - host.memory_used):
        return f"needs {cell.memory_mb} MB of memory and has {max(0, free)} free"
    if reason := _shared_cpu_shortage(host, cell, ratios):
        return reason
    pinned = (
        0 if cell.dedicated_cpus is None else _pin_cpus(host, cell.dedicated_cpus, cell.thread_policy, emulator_cpus)
    )
    if isinstance(pinned, str):
        return pinned
    used = {"shared_used": host.shared_used + cell.shared_cpus, "memory_used": host.memory_used + cell.memory_mb}
    return replace(host, pinned=host.pinned | pinned, pages=pages, **used)


def with_page_size(host: HostCell, cell: GuestCell) -> GuestCell:
    """Return the guest cell, with a page size such as "large" resolved to the size that this host cell would choose."""
    # "small", "large" and "any" are stored as negative sizes. The chosen size is that of the pool that lost free pages.
    if (cell.page_kb or 0) < 0 and not isinstance(pools_after := _page_pools_after(host, cell), str):
        changed_sizes = (
            after.size_kb for after, before in zip(pools_after, host.pages, strict=True) if after is not before
        )
        return replace(cell, page_kb=next(changed_sizes))
    return cell


def _page_pools_after(host: HostCell, cell: GuestCell) -> tuple[PagePool, ...] | str:
    """Return the host cell's page pools with the guest cell's memory taken, or the reason why it does not fit."""
    # A guest must not overcommit pages if it requests a page size or has pinned CPUs. Older Nova releases check a
    # pinned guest against the host cell's free memory instead. For such a release, the guest cell has
    # `needs_free_memory` set, and `fit_cell` does that check.
    may_overcommit = (cell.dedicated_cpus is None or cell.needs_free_memory) and not cell.page_kb
    if not host.pages and not cell.page_kb:
        available = host.memory_mb - (0 if may_overcommit else host.memory_used)
        if cell.memory_mb > available:
            return f"needs {cell.memory_mb} MB of memory and has {max(0, available)} free"
        return ()
    kilobytes, reasons = cell.memory_mb * 1024, []
    for pages in reversed(_allowed_pools(host, cell.page_kb or SMALL_PAGES)):
        count, rest = divmod(kilobytes, pages.size_kb)
        available = pages.total if may_overcommit else pages.free
        if rest:
            reasons.append(f"cannot divide {cell.memory_mb} MB into pages of {pages.size_kb} kB")
        elif count > available:
            reasons.append(f"needs {count} pages of {pages.size_kb} kB and has {max(0, available)} free")
        else:
            return tuple(replace(pool, free=pool.free - count) if pool is pages else pool for pool in host.pages)
    return ", or ".join(reasons) or "has no pages of the size that is needed"


def _allowed_pools(host: HostCell, page_kb: int) -> tuple[PagePool, ...]:
    pools_by_symbolic_size = {SMALL_PAGES: host.pages[:1], LARGE_PAGES: host.pages[1:], ANY_PAGES: host.pages}
    return pools_by_symbolic_size.get(page_kb, tuple(pages for pages in host.pages if pages.size_kb == page_kb))


def _shared_cpu_shortage(host: HostCell, cell: GuestCell, ratios: tuple[float, float] | None) -> str | None:
    """Return why the host cell lacks CPUs or memory for a guest cell with shared CPUs, or None if it has enough."""
    cpus = host.shared_cpus.bit_count()
    if cell.shared_cpus > cpus:
        return f"needs {cell.shared_cpus} shared CPUs and has {cpus}"
    if ratios is None or not cell.shared_cpus:
        return None
    cpu_ratio, ram_ratio = ratios
    if cell.shared_cpus > (headroom := cpus * cpu_ratio - host.shared_used):
        return f"needs {cell.shared_cpus} shared vCPUs and has {max(0, int(headroom))} free"
    if cell.memory_mb > (headroom := host.memory_mb * ram_ratio - host.memory_used):
        return f"needs {cell.memory_mb} MB of memory and has {max(0, int(headroom))} free"
    return None


def _pin_cpus(host: HostCell, cpus: int, policy: str | None, emulator_cpus: int) -> int | str:
    """Return the mask of the CPUs to pin under the thread `policy`, or the reason why there are too few."""
    free = host.free_cpus
    if cpus + emulator_cpus > free.bit_count():
        return f"needs {cpus + emulator_cpus} dedicated CPUs and has {free.bit_count()} free"
    if policy == "isolate":
        return _pin_isolated(host, cpus, emulator_cpus)
    free_by_core = [list(bits(core & free)) for core in host.cores if core & free]
    # Use the largest number of threads per core that still yields enough CPUs.
    min_threads = 2 if policy == "require" else 1
    for threads in range(max(map(len, free_by_core), default=0), min_threads - 1, -1):
        candidates = [cpu for core in free_by_core if len(core) >= threads for cpu in core[:threads]]
        if len(candidates) >= cpus:
            break
    else:
        if policy == "require":
            paired = sum(len(core) for core in free_by_core if len(core) > 1)
            return f"needs {cpus} dedicated CPUs with their siblings and has {paired} free"
        candidates = [cpu for core in free_by_core for cpu in core]
    pinned = union(candidates[:cpus])
    pinned |= union(islice((cpu for core in free_by_core for cpu in core if not cpu & pinned), emulator_cpus))
    return pinned if pinned.bit_count() == cpus + emulator_cpus else "reports too few cores for its dedicated CPUs"


def _pin_isolated(host: HostCell, cpus: int, emulator_cpus: int) -> int | str:
    """Pin one whole core for each CPU and leave its siblings idle, as the `isolate` thread policy requires."""
    threads = max((core.bit_count() for core in host.cores), default=1)
    # Nova isolates sibling threads only on a legacy host, which reports the same CPUs as both dedicated and shared.
    if threads > 1 and host.dedicated_cpus != host.shared_cpus:
        return "has sibling threads, which the thread policy isolate forbids"
    free_cores = [core for core in host.cores if (core & host.free_cpus).bit_count() == threads]
    emulator_cores = [core for core in host.cores if core & host.free_cpus and core not in free_cores[:cpus]]
    if not 0 < cpus <= len(free_cores) or len(emulator_cores) < emulator_cpus:
        return f"needs {cpus + emulator_cpus} whole cores and has {len(free_cores)} free"
    return union([*free_cores[:cpus], *emulator_cores[:emulator_cpus]])
