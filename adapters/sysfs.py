"""Discovers the NUMA topology, CPUs and PCI devices of a Linux machine from sysfs."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import TypeVar

from shardsched.model.errors import InvalidInput
from shardsched.model.numa.cpu_lists import numbers_in, parse_mask, union
from shardsched.model.numa.topology import CoreType, CpuKind, Device, HugePages, NumaNode

Core = tuple[int, ...]  # The ids of one core's hardware threads.
Key = TypeVar("Key", bound=Hashable)

# Device kinds by PCI class prefix. Among network controllers, instances can use only virtual functions.
_DEVICE_CLASSES = {"0x03": "gpu", "0x12": "accelerator", "0x0b40": "accelerator", "0x02": "vf"}
# A display controller from one of these vendors is not a GPU. It only drives the console of a BMC or a virtual machine.
_CONSOLE_VENDORS = {"1a03", "102b", "19e5", "1234", "1013", "15ad", "1b36", "1af4", "1d0f"}
# A CPU whose `cpu_capacity` is below this fraction of the machine's highest `cpu_capacity` is an efficiency core.
_EFFICIENCY_CORE_RATIO = 0.75
_MEMORY_TOTAL = re.compile(r"MemTotal:\s*(\d+) kB")
_GPU_NODE = re.compile(r"Node:\s*(\d+)")


def discover(root: Path) -> tuple[NumaNode, ...]:
    """Return the machine's NUMA nodes, without offline CPUs. Raises InvalidInput if `root` is not a sysfs.

    Some facts are not in sysfs. They are read from the `proc` folder beside `root`.
    """
    cpus, proc = _CpuReader(root), root.resolve().parent / "proc"
    if not cpus.online:
        raise InvalidInput(f"{root}/devices/system/cpu/online lists no CPUs; this needs the sysfs of a Linux machine")
    folders = {int(path.name.removeprefix("node")): path for path in (root / "devices/system/node").glob("node[0-9]*")}
    devices = list(_read_devices(root))
    if not folders:
        # The kernel was built without NUMA support.
        if not (memory_mb := _read_memory_mb(proc)):
            raise InvalidInput(f"{root} has no NUMA nodes, so the size of the memory must come from {proc}/meminfo")
        return (cpus.read_node(0, cpus.online, memory_mb, root / "kernel/mm", (device for _, device in devices)),)
    cpu_masks = {
        node_id: _read_cpu_list_or_bitmap(node_folder / "cpulist", node_folder / "cpumap") & cpus.online
        for node_id, node_folder in folders.items()
    }
    # A CPU can be online while its NUMA node is offline and has no folder. If that CPU's folder links to a node, the
    # CPU is assigned to that node. Otherwise it is assigned to a new node.
    first_unused_id = min(set(range(len(folders) + 1)) - folders.keys())
    for cpu in numbers_in(cpus.online & ~union(cpu_masks.values())):
        node_id = next(cpus.linked_nodes(cpu), first_unused_id)
        cpu_masks[node_id] = cpu_masks.get(node_id, 0) | 1 << cpu
    gpu_memory_nodes = _gpu_memory_nodes(proc)
    cpu_masks = {node_id: mask for node_id, mask in cpu_masks.items() if mask or node_id not in gpu_memory_nodes}
    devices_by_node: dict[int, list[Device]] = {}
    for node_id, device in devices:
        # A device whose NUMA node is unknown is assigned to the first node.
        devices_by_node.setdefault(node_id if node_id in cpu_masks else min(cpu_masks), []).append(device)
    nodes = []
    for node_id, mask in sorted(cpu_masks.items()):
        folder = root / f"devices/system/node/node{node_id}"
        local_devices = devices_by_node.get(node_id, ())
        nodes.append(cpus.read_node(node_id, mask, _read_memory_mb(folder), folder, local_devices))
    return tuple(nodes)


def _gpu_memory_nodes(proc: Path) -> set[int]:
    """Return the NUMA nodes that represent the memory of NVIDIA GPUs. Any other node without CPUs is host memory."""
    statuses = map(_read_text, proc.glob("driver/nvidia/gpus/*/numa_status"))
    return {int(node_id) for status in statuses for node_id in _GPU_NODE.findall(status)}


def _read_memory_mb(folder: Path) -> int:
    total = _MEMORY_TOTAL.search(_read_text(folder / "meminfo"))
    return int(total[1]) // 1024 if total else 0


class _CpuReader:
    """Reads the CPUs' topology. A mask is a set of CPUs, held as an integer with one bit for each CPU id."""

    def __init__(self, root: Path) -> None:
        self._folder = root / "devices/system/cpu"
        self.online = _read_cpu_list(self._folder / "online")
        self._atom_cpus = _read_cpu_list(root / "devices/cpu_atom/cpus")  # Intel's efficiency cores.
        self._max_capacity = max((self._read_number(cpu, "cpu_capacity") for cpu in numbers_in(self.online)), default=0)

    def linked_nodes(self, cpu: int) -> Iterator[int]:
        return (int(link.name.removeprefix("node")) for link in (self._folder / f"cpu{cpu}").glob("node[0-9]*"))

    def read_node(self, node_id: int, mask: int, memory_mb: int, folder: Path, devices: Iterable[Device]) -> NumaNode:
        cores, ungrouped_cpus = [], mask
        for cpu in numbers_in(mask):
            if ungrouped_cpus & (1 << cpu):
                topology = self._folder / f"cpu{cpu}/topology"
                siblings = _read_cpu_list_or_bitmap(topology / "thread_siblings_list", topology / "thread_siblings")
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
        caches = (
            (
                _read_int(folder / "level"),
                _read_cpu_list_or_bitmap(folder / "shared_cpu_list", folder / "shared_cpu_map"),
            )
            for folder in folders
        )
        return max(caches, default=(0, 0))[1]

    def _core_kind(self, cpu: int) -> tuple[CoreType, int]:
        """Return the CPU's core type, and its highest frequency in MHz or 0 if that is unknown."""
        is_low_capacity_cpu = 0 < self._read_number(cpu, "cpu_capacity") < _EFFICIENCY_CORE_RATIO * self._max_capacity
        max_mhz = max(0, self._read_number(cpu, "cpufreq/cpuinfo_max_freq")) // 1000
        is_atom = bool(self._atom_cpus & (1 << cpu))
        return ("efficiency" if is_atom or is_low_capacity_cpu else "performance"), max_mhz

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
    """Yield each PCI device that instances can use, with the id of its NUMA node."""
    for folder in sorted((root / "bus/pci/devices").glob("*")):
        pci_class = _read_text(folder / "class")
        vendor, product = (_read_text(folder / name).removeprefix("0x") for name in ("vendor", "device"))
        kind = next((name for prefix, name in _DEVICE_CLASSES.items() if pci_class.startswith(prefix)), None)
        is_console_gpu = kind == "gpu" and vendor in _CONSOLE_VENDORS
        if kind and not is_console_gpu and (kind != "vf" or (folder / "physfn").exists()):
            yield _read_int(folder / "numa_node"), Device(f"{kind}-{vendor}:{product}", folder.name)


def _read_text(path: Path) -> str:
    """Return the file's text, or an empty string if the kernel omits the file or refuses to read it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _read_int(path: Path) -> int:
    """Return the file's number, or -1 if the file is missing or holds no number."""
    text = _read_text(path)
    return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else -1


def _read_cpu_list_or_bitmap(list_file: Path, bitmap_file: Path) -> int:
    """Read a mask of CPUs from the list file, or else from the hexadecimal bitmap. Old kernels have no list file."""
    try:
        return _read_cpu_list(list_file) or int(_read_text(bitmap_file).replace(",", "") or "0", 16)
    except ValueError:
        raise InvalidInput(f"{bitmap_file}: expected a bitmap of CPUs, such as 00000000,000000ff") from None


def _read_cpu_list(path: Path) -> int:
    try:
        return parse_mask(_read_text(path))
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None
