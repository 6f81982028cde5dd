"""The NUMA and PCI needs of a guest (a Nova instance), and nova-compute's report of its NUMA cells and PCI pools.

nova-compute, not the scheduler, does the actual pinning. These internal types are stored as JSON, and are parsed only
for requests that have NUMA or PCI needs.
"""

import functools
from typing import Final

import msgspec
from msgspec.structs import replace

# A guest may ask for one of these instead of an exact page size. The values are Nova's.
SMALL_PAGES: Final = -1
LARGE_PAGES: Final = -2
ANY_PAGES: Final = -3
# If Placement tracks a PCI pool's devices, this tag holds the uuid of the pool's resource provider.
PROVIDER_TAG: Final = "rp_uuid"

Tags = tuple[tuple[str, str | None], ...]
"""Sorted key-value pairs, with the values in lower case."""

DeviceProviders = tuple[tuple[str, ...], ...]
"""For each of a guest's PCI requests, the provider uuid of each device. It is empty unless Placement tracks devices."""


class _FrozenStruct(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """The base class of this module's types. They are immutable and hashable, so that they can be cache keys."""


class Networks(_FrozenStruct, frozen=True):
    """The networks that a guest needs, or the networks that are attached to a host's NUMA cell."""

    physical: tuple[str, ...] = ()  # The names of the physical networks (physnets).
    tunneled: bool = False


class GuestCell(_FrozenStruct, frozen=True):
    """One of a guest's NUMA nodes. `dedicated_cpus` is None unless its CPU policy is dedicated or mixed."""

    memory_mb: int
    shared_cpus: int = msgspec.field(default=0, name="shared")
    dedicated_cpus: int | None = msgspec.field(default=None, name="dedicated")
    thread_policy: str | None = None
    page_kb: int | None = None
    # True if this cell's memory must fit in the host cell's total free memory, as older Nova releases require of a
    # guest with pinned CPUs. In that case, the host cell's free pages are checked only if `page_kb` is set.
    needs_free_memory: bool = False


class GuestPciRequest(_FrozenStruct, frozen=True):
    """A request for `count` devices, each of which must have all the tags of at least one entry in `specs`."""

    count: int
    specs: tuple[Tags, ...]
    affinity: str = "legacy"  # Nova's PCI NUMA affinity policy: required, socket, legacy or preferred.


class Guest(_FrozenStruct, frozen=True):
    cells: tuple[GuestCell, ...] = ()
    isolates_emulator: bool = False  # True if the emulator threads need a dedicated CPU of their own.
    devices: tuple[GuestPciRequest, ...] = ()
    networks: Networks = Networks()
    packs_cells: bool = msgspec.field(default=False, name="packs")  # True if the fullest cells are tried first.
    applies_allocation_ratios: bool = msgspec.field(default=True, name="limited")
    providers: DeviceProviders = ()


class PagePool(_FrozenStruct, frozen=True, array_like=True):
    size_kb: int
    total: int
    free: int
    reserved: int = 0


class HostCell(_FrozenStruct, frozen=True):
    """A host's NUMA cell. Unlike in GuestCell, `shared_cpus` and `dedicated_cpus` are bit masks, not counts."""

    id: int
    memory_mb: int
    shared_cpus: int = msgspec.field(default=0, name="shared")
    dedicated_cpus: int = msgspec.field(default=0, name="dedicated")
    cores: tuple[int, ...] = ()  # One mask for each set of sibling threads in `dedicated_cpus`.
    pinned: int = 0  # The mask of the dedicated CPUs that are in use.
    shared_used: int = 0  # The number of vCPUs that run on `shared_cpus`.
    memory_used: int = 0  # In MB.
    pages: tuple[PagePool, ...] = ()  # In order of page size.
    socket: int | None = None
    networks: Networks = Networks()

    @property
    def free_cpus(self) -> int:
        return self.dedicated_cpus & ~self.pinned

    def without_guests(self) -> "HostCell":
        pages = tuple(replace(pool, free=pool.total - pool.reserved) for pool in self.pages)
        return replace(self, pinned=0, shared_used=0, memory_used=0, pages=pages)


class PciPool(_FrozenStruct, frozen=True):
    """A number of identical free PCI devices."""

    free: int
    tags: Tags
    cell: int | None = None

    @property
    def provider(self) -> str | None:
        return dict(self.tags).get(PROVIDER_TAG)

    def on_provider(self, uuid: str) -> "PciPool":
        return replace(self, tags=tuple(sorted((dict(self.tags) | {PROVIDER_TAG: uuid}).items())))


class HostNumaReport(_FrozenStruct, frozen=True):
    cells: tuple[HostCell, ...] = ()
    pools: tuple[PciPool, ...] = ()  # In the order in which nova-compute uses the pools.
    cpu_ratio: float = 1.0
    ram_ratio: float = 1.0


def as_text(value: Guest | HostNumaReport) -> str:
    return msgspec.json.encode(value).decode()


@functools.lru_cache(maxsize=1024)
def read_guest(text: str) -> Guest:
    return msgspec.json.decode(text, type=Guest)


@functools.lru_cache(maxsize=16_384)
def read_report(text: str) -> HostNumaReport:
    return msgspec.json.decode(text or "{}", type=HostNumaReport)
