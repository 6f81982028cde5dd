"""Discovers the NUMA topology, CPUs and PCI devices of a Linux machine from sysfs."""

import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import TypeVar

from shardsched.model.errors import InvalidInput
from shardsched.model.numa.cpu_lists import numbers_in, parse_mask
from shardsched.model.numa.topology import CoreType, CpuKind, Device, HugePages, NumaNode

Core = tuple[int, ...]
Key = TypeVar("Key", bound=Hashable)

# Device kinds by PCI class prefix. Among network controllers, instances can use only virtual functions.
_DEVICE_CLASSES = {"0x03": "gpu", "0x12": "accelerator", "0x0b40": "accelerator", "0x02": "vf"}
# These vendors' display controllers are the consoles of management chips and emulators, not GPUs.
_CONSOLE_VENDORS = {"1a03", "102b", "19e5", "1234", "1013", "15ad", "1b36", "1af4", "1d0f"}
# A CPU whose `cpu_capacity` is below this fraction of the machine's highest `cpu_capacity` is an efficiency core.
_EFFICIENCY_CORE_RATIO = 0.75
_MEMORY_TOTAL = re.compile(r"MemTotal:\s*(\d+) kB")


def discover(root: Path) -> tuple[NumaNode, ...]:
    """Return the machine's NUMA cells, without offline CPUs. Raises InvalidInput if `root` is not a sysfs."""
    cpus = _CpuReader(root)
    if not cpus.online:
        raise InvalidInput(f"{root}/devices/system/cpu/online lists no CPUs; this needs the sysfs of a Linux machine")
    folders = {int(path.name[4:]): path for path in (root / "devices/system/node").glob("node[0-9]*")}
    devices = list(_read_devices(root))
    if not folders:
        # The kernel was built without NUMA support.
        memory_mb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
        return (cpus.read_node(0, cpus.online, memory_mb, root / "kernel/mm", (device for _, device in devices)),)
    nodes = []
    for node_id, folder in sorted(folders.items()):
        total = _MEMORY_TOTAL.search(_read_text(folder / "meminfo"))
        local_devices = (device for node, device in devices if (node if node in folders else min(folders)) == node_id)
        online = _read_cpu_mask(folder / "cpulist") & cpus.online
        nodes.append(cpus.read_node(node_id, online, int(total[1]) >> 10 if total else 0, folder, local_devices))
    return tuple(nodes)


class _CpuReader:
    def __init__(self, root: Path) -> None:
        self._folder = root / "devices/system/cpu"
        self.online = _read_cpu_mask(self._folder / "online")
        self._atom_cpus = _read_cpu_mask(root / "devices/cpu_atom/cpus")
        self._max_capacity = max((self._read_number(cpu, "cpu_capacity") for cpu in numbers_in(self.online)), default=0)

    def read_node(self, node_id: int, mask: int, memory_mb: int, folder: Path, devices: Iterable[Device]) -> NumaNode:
        cores, ungrouped_cpus = [], mask
        for cpu in numbers_in(mask):
            if ungrouped_cpus & (1 << cpu):
                siblings = _read_cpu_mask(self._folder / f"cpu{cpu}/topology/thread_siblings_list")
                threads = (siblings | (1 << cpu)) & ungrouped_cpus
                cores.append(numbers_in(threads))
                ungrouped_cpus &= ~threads
        sockets = {self._read_number(core[0], "topology/physical_package_id") for core in cores}
        clusters, kinds = _group_cpus(cores, self._last_level_cache), _group_cpus(cores, self._core_kind)
        return NumaNode(
            cores=tuple(cores),
            memory_mb=memory_mb,
            id=node_id,
            socket=min(sockets) if len(sockets) == 1 and min(sockets) >= 0 else None,
            huge_pages=tuple(sorted(_read_huge_pages(folder), key=lambda pages: pages.size_kb)),
            cache_clusters=tuple(clusters.values()) if len(clusters) > 1 else (),
            cpu_kinds=tuple(CpuKind(members, *kind) for kind, members in kinds.items() if kind != ("performance", 0)),
            devices=tuple(devices),
        )

    def _last_level_cache(self, cpu: int) -> int:
        """Return the mask of the CPUs that share this CPU's last-level cache."""
        folders = (self._folder / f"cpu{cpu}/cache").glob("index[0-9]*")
        caches = ((_read_int(folder / "level"), _read_cpu_mask(folder / "shared_cpu_list")) for folder in folders)
        return max(caches, default=(0, 0))[1]

    def _core_kind(self, cpu: int) -> tuple[CoreType, int]:
        is_slow = 0 < self._read_number(cpu, "cpu_capacity") < _EFFICIENCY_CORE_RATIO * self._max_capacity
        max_mhz = max(0, self._read_number(cpu, "cpufreq/cpuinfo_max_freq")) // 1000
        is_atom = bool(self._atom_cpus & (1 << cpu))
        return ("efficiency" if is_atom or is_slow else "performance"), max_mhz

    def _read_number(self, cpu: int, name: str) -> int:
        return _read_int(self._folder / f"cpu{cpu}" / name)


def _group_cpus(cores: Iterable[Core], key_of_cpu: Callable[[int], Key]) -> dict[Key, tuple[int, ...]]:
    groups: dict[Key, list[Core]] = {}
    for core in cores:
        groups.setdefault(key_of_cpu(core[0]), []).append(core)
    return {key: tuple(sorted(chain(*members))) for key, members in groups.items()}


def _read_huge_pages(folder: Path) -> Iterator[HugePages]:
    for pool in (folder / "hugepages").glob("hugepages-[0-9]*kB"):
        if (count := _read_int(pool / "nr_hugepages")) > 0:
            yield HugePages(int(pool.name.removeprefix("hugepages-").removesuffix("kB")), count)


def _read_devices(root: Path) -> Iterator[tuple[int, Device]]:
    """Yield each PCI device that instances can use, with the id of its NUMA cell."""
    for folder in sorted((root / "bus/pci/devices").glob("*")):
        pci_class = _read_text(folder / "class")
        vendor, product = (_read_text(folder / name).removeprefix("0x") for name in ("vendor", "device"))
        kind = next((name for prefix, name in _DEVICE_CLASSES.items() if pci_class.startswith(prefix)), None)
        is_console = kind == "gpu" and vendor in _CONSOLE_VENDORS
        if kind and not is_console and (kind != "vf" or (folder / "physfn").exists()):
            yield _read_int(folder / "numa_node"), Device(f"{kind}-{vendor}:{product}", folder.name)


def _read_text(path: Path) -> str:
    """Return the file's text, or an empty string if the kernel omits the file or refuses to read it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _read_int(path: Path) -> int:
    text = _read_text(path)
    return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else -1


def _read_cpu_mask(path: Path) -> int:
    try:
        return parse_mask(_read_text(path))
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None
