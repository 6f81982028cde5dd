"""The topology of a Linux machine, from its sysfs."""

import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import TypeVar

from shardsched.model.errors import InvalidInput
from shardsched.model.numa.cpu_lists import from_list, numbers_in
from shardsched.model.numa.topology import CoreType, CpuKind, Device, HugePages, NumaNode

Core = tuple[int, ...]
Trait = TypeVar("Trait", bound=Hashable)

# By the start of a PCI class. Of network controllers only the virtual functions are for instances.
_DEVICE_CLASSES = {"0x03": "gpu", "0x12": "accelerator", "0x0b40": "accelerator", "0x02": "vf"}
# Their display controllers are the consoles of management chips and of emulators.
_CONSOLE_VENDORS = {"1a03", "102b", "19e5", "1234", "1013", "15ad", "1b36", "1af4", "1d0f"}
# Where the kernel rates CPUs, those well below the best are the little cores.
_LITTLE = 0.75
_MEMORY_TOTAL = re.compile(r"MemTotal:\s*(\d+) kB")


def discover(root: Path) -> tuple[NumaNode, ...]:
    """Offline CPUs are left out. Raises InvalidInput if `root` is no sysfs."""
    cpus = _Cpus(root)
    if not cpus.online:
        raise InvalidInput(f"{root}/devices/system/cpu/online lists no CPUs; this needs the sysfs of a Linux machine")
    folders = {int(each.name[4:]): each for each in (root / "devices/system/node").glob("node[0-9]*")}
    devices = list(_devices(root))
    if not folders:
        # A kernel that was built without NUMA.
        megabytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
        return (cpus.node(0, cpus.online, megabytes, root / "kernel/mm", (device for _, device in devices)),)
    nodes = []
    for number, folder in sorted(folders.items()):
        total = _MEMORY_TOTAL.search(_text(folder / "meminfo"))
        own = (device for node, device in devices if (node if node in folders else min(folders)) == number)
        online = _listed(folder / "cpulist") & cpus.online
        nodes.append(cpus.node(number, online, int(total[1]) >> 10 if total else 0, folder, own))
    return tuple(nodes)


class _Cpus:
    def __init__(self, root: Path) -> None:
        self._folder = root / "devices/system/cpu"
        self.online = _listed(self._folder / "online")
        self._atoms = _listed(root / "devices/cpu_atom/cpus")
        self._best = max((self._number(cpu, "cpu_capacity") for cpu in numbers_in(self.online)), default=0)

    def node(self, number: int, cpus: int, megabytes: int, folder: Path, devices: Iterable[Device]) -> NumaNode:
        cores, left = [], cpus
        for cpu in numbers_in(cpus):
            if left >> cpu & 1:
                threads = (_listed(self._folder / f"cpu{cpu}/topology/thread_siblings_list") | 1 << cpu) & left
                cores.append(numbers_in(threads))
                left &= ~threads
        sockets = {self._number(core[0], "topology/physical_package_id") for core in cores}
        clusters, kinds = _grouped(cores, self._last_cache), _grouped(cores, self._kind)
        return NumaNode(
            cores=tuple(cores),
            memory_mb=megabytes,
            id=number,
            socket=min(sockets) if len(sockets) == 1 and min(sockets) >= 0 else None,
            huge_pages=tuple(sorted(_huge_pages(folder), key=lambda pages: pages.size_kb)),
            cache_clusters=tuple(clusters.values()) if len(clusters) > 1 else (),
            cpu_kinds=tuple(CpuKind(own, *kind) for kind, own in kinds.items() if kind != ("performance", 0)),
            devices=tuple(devices),
        )

    def _last_cache(self, cpu: int) -> int:
        caches = (self._folder / f"cpu{cpu}/cache").glob("index[0-9]*")
        return max(((_integer(each / "level"), _listed(each / "shared_cpu_list")) for each in caches), default=(0, 0))[
            1
        ]

    def _kind(self, cpu: int) -> tuple[CoreType, int]:
        little = self._atoms >> cpu & 1 or 0 < self._number(cpu, "cpu_capacity") < _LITTLE * self._best
        return "efficiency" if little else "performance", max(0, self._number(cpu, "cpufreq/cpuinfo_max_freq")) // 1000

    def _number(self, cpu: int, name: str) -> int:
        return _integer(self._folder / f"cpu{cpu}" / name)


def _grouped(cores: Iterable[Core], trait_of: Callable[[int], Trait]) -> dict[Trait, tuple[int, ...]]:
    groups: dict[Trait, list[Core]] = {}
    for core in cores:
        groups.setdefault(trait_of(core[0]), []).append(core)
    return {trait: tuple(sorted(chain(*own))) for trait, own in groups.items()}


def _huge_pages(folder: Path) -> Iterator[HugePages]:
    for each in (folder / "hugepages").glob("hugepages-[0-9]*kB"):
        if (count := _integer(each / "nr_hugepages")) > 0:
            yield HugePages(int(each.name.removeprefix("hugepages-").removesuffix("kB")), count)


def _devices(root: Path) -> Iterator[tuple[int, Device]]:
    for folder in sorted((root / "bus/pci/devices").glob("*")):
        code = _text(folder / "class")
        vendor, product = (_text(folder / name).removeprefix("0x") for name in ("vendor", "device"))
        kind = next((name for start, name in _DEVICE_CLASSES.items() if code.startswith(start)), None)
        is_console = kind == "gpu" and vendor in _CONSOLE_VENDORS
        if kind and not is_console and (kind != "vf" or (folder / "physfn").exists()):
            yield _integer(folder / "numa_node"), Device(f"{kind}-{vendor}:{product}", folder.name)


def _text(path: Path) -> str:
    """What a kernel does not know, it leaves out or refuses to read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _integer(path: Path) -> int:
    text = _text(path)
    return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else -1


def _listed(path: Path) -> int:
    try:
        return from_list(_text(path))
    except InvalidInput as fault:
        raise InvalidInput(f"{path}: {fault}") from None
