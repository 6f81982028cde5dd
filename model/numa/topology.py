"""A host's NUMA topology, and a request's CPU pools, memory policy and devices."""

from fnmatch import fnmatchcase
from typing import Final, Literal

import msgspec

CoreType = Literal["performance", "efficiency"]
Strength = Literal["required", "preferred"]
PoolType = Literal["exclusive", "shared", "system"]

VCPU: Final = "VCPU"
MEMORY: Final = "MEMORY_MB"
WHOLE_DEVICE: Final = 1000  # Shares of a device are counted in thousandths ("milli").


class _HashableInput(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, cache_hash=True):
    """The base class of this module's types. They are hashable, so that results can be cached for identical hosts."""


class HugePages(_HashableInput, frozen=True):
    """A number of huge pages of one size. A request may omit `count` to put all of its memory in such pages."""

    size_kb: int
    count: int | None = None

    @property
    def kilobytes(self) -> int:
        return self.size_kb * (self.count or 0)


class CpuKind(_HashableInput, frozen=True):
    """CPUs with the same core type and maximum frequency."""

    cpus: tuple[int, ...]
    type: CoreType = "performance"
    mhz: int = 0


class Device(_HashableInput, frozen=True):
    """Either one device with an `id` (such as its PCI address), or `count` devices with generated ids like `a100/0`."""

    model: str
    id: str | None = None
    count: int = 1


class NumaNode(_HashableInput, frozen=True):
    """One NUMA node of a host."""

    cores: tuple[tuple[int, ...], ...] = ()  # Each core is a set of sibling threads.
    memory_mb: int = 0  # Includes huge pages.
    id: int | None = None  # Defaults to the node's position in the host's list.
    socket: int | None = None
    huge_pages: tuple[HugePages, ...] = ()
    cache_clusters: tuple[tuple[int, ...], ...] = ()
    cpu_kinds: tuple[CpuKind, ...] = ()
    devices: tuple[Device, ...] = ()


class PoolSizes(_HashableInput, frozen=True):
    """How many CPUs are set aside for each type of pool. If only one is given, the other type gets the rest."""

    exclusive: int | None = None
    shared: int | None = None


class Topology(_HashableInput, frozen=True):
    numa: tuple[NumaNode, ...]
    reserved_cpus: tuple[int, ...] = ()
    pool_sizes: PoolSizes | None = None


class CoreTypeWanted(_HashableInput, frozen=True):
    required: CoreType | None = None
    preferred: CoreType | None = None


class FrequencyWanted(_HashableInput, frozen=True):
    required: int | None = None
    preferred: int | None = None


class CpuPool(_HashableInput, frozen=True):
    """A named set of CPUs that an instance asks for.

    An `exclusive` pool has pinned CPUs of its own. A `shared` pool runs on the host's unpinned CPUs, and `cpus` is its
    guaranteed share of them. A `system` pool runs on the host's reserved CPUs.
    """

    name: str
    type: PoolType
    cpus: int
    burst: int | None = None  # The most CPUs that the pool may have. The CPUs beyond `cpus` are not guaranteed.
    spread: int = 1  # The number of NUMA nodes to spread the pool over.
    siblings: Strength | None = None  # Asks for whole cores.
    same_cache: Strength | None = None
    near_devices: Strength | None = None
    core_type: CoreTypeWanted = CoreTypeWanted()
    min_mhz: FrequencyWanted = FrequencyWanted()
    # The CPUs that a running instance has already pinned. Only `adopt`, which records such instances, sets this.
    cpuset: str | None = None


class Memory(_HashableInput, frozen=True):
    policy: Literal["bound", "preferred", "interleaved"] = "preferred"
    huge_pages: HugePages | None = None


class DevicesWanted(_HashableInput, frozen=True):
    """A request for `count` devices that match the glob `model`. `milli` is the share of each device, in thousandths.

    Only `adopt` sets `ids`, the devices that a running instance already has.
    """

    model: str
    count: int = 1
    milli: int = WHOLE_DEVICE
    ids: tuple[str, ...] = ()

    def matches(self, model: str) -> bool:
        return model == self.model or fnmatchcase(model, self.model)
