"""What a host is made of, and what a request may ask of its parts."""

from fnmatch import fnmatchcase
from typing import Final, Literal

import msgspec

CoreType = Literal["performance", "efficiency"]
Strength = Literal["required", "preferred"]
PoolType = Literal["exclusive", "shared", "system"]

VCPU: Final = "VCPU"
MEMORY: Final = "MEMORY_MB"
WHOLE_DEVICE: Final = 1000


class _Part(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, cache_hash=True):
    """Hashable, so that what is worked out for one host serves all that are like it."""


class HugePages(_Part, frozen=True):
    """In a request, `count` may be left out to put all of its memory in such pages."""

    size_kb: int
    count: int | None = None

    @property
    def kilobytes(self) -> int:
        return self.size_kb * (self.count or 0)


class CpuKind(_Part, frozen=True):
    """CPUs of one core type and top frequency."""

    cpus: tuple[int, ...]
    type: CoreType = "performance"
    mhz: int = 0


class Device(_Part, frozen=True):
    """One device with an `id`, such as its PCI address, or `count` of them, which are numbered within the host."""

    model: str
    id: str | None = None
    count: int = 1


class NumaNode(_Part, frozen=True):
    """Each of `cores` lists its sibling threads. `memory_mb` includes the huge pages. `id` defaults to its position."""

    cores: tuple[tuple[int, ...], ...] = ()
    memory_mb: int = 0
    id: int | None = None
    socket: int | None = None
    huge_pages: tuple[HugePages, ...] = ()
    cache_clusters: tuple[tuple[int, ...], ...] = ()
    cpu_kinds: tuple[CpuKind, ...] = ()
    devices: tuple[Device, ...] = ()


class PoolSizes(_Part, frozen=True):
    """How many CPUs are set aside for each type of pool. If one is given, the other has the rest."""

    exclusive: int | None = None
    shared: int | None = None


class Topology(_Part, frozen=True):
    numa: tuple[NumaNode, ...]
    reserved_cpus: tuple[int, ...] = ()
    pool_sizes: PoolSizes | None = None


class CoreTypeWanted(_Part, frozen=True):
    required: CoreType | None = None
    preferred: CoreType | None = None


class FrequencyWanted(_Part, frozen=True):
    required: int | None = None
    preferred: int | None = None


class CpuPool(_Part, frozen=True):
    """`spread` is a number of NUMA nodes. `cpuset` is for adopting: the CPUs that an exclusive pool already has."""

    name: str
    type: PoolType
    cpus: int
    burst: int | None = None
    spread: int = 1
    siblings: Strength | None = None
    same_cache: Strength | None = None
    near_devices: Strength | None = None
    core_type: CoreTypeWanted = CoreTypeWanted()
    min_mhz: FrequencyWanted = FrequencyWanted()
    cpuset: str | None = None


class Memory(_Part, frozen=True):
    policy: Literal["bound", "preferred", "interleaved"] = "preferred"
    huge_pages: HugePages | None = None


class DevicesWanted(_Part, frozen=True):
    """`count` devices whose model matches a glob, and `milli` thousandths of each. `ids` is for adopting."""

    model: str
    count: int = 1
    milli: int = WHOLE_DEVICE
    ids: tuple[str, ...] = ()

    def matches(self, model: str) -> bool:
        return model == self.model or fnmatchcase(model, self.model)
