"""A guest whose host does the final pinning, as Nova's computes do, and what such a host reports of its parts.

These are internal. They are stored as text, which is read only for a request that has such a guest.
"""

import functools
from typing import Final

import msgspec

# What a guest may ask for instead of a size of page. The numbers are Nova's.
SMALL_PAGES: Final = -1
LARGE_PAGES: Final = -2
ANY_PAGES: Final = -3

Tags = tuple[tuple[str, str | None], ...]
"""Sorted pairs, with the values in lower case."""

DeviceProviders = tuple[tuple[str, ...], ...]
"""For each of a guest's `devices`, the provider of each device, where Placement chooses them."""


class _Value(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True):
    pass


class Networks(_Value, frozen=True):
    physical: tuple[str, ...] = ()
    tunneled: bool = False


class GuestCell(_Value, frozen=True):
    """One of a guest's NUMA nodes. `dedicated` is None unless its CPU policy is dedicated or mixed."""

    memory_mb: int
    shared: int = 0
    dedicated: int | None = None
    thread_policy: str | None = None
    page_kb: int | None = None


class GuestPciRequest(_Value, frozen=True):
    """`count` devices that each have all the tags of one of `specs`."""

    count: int
    specs: tuple[Tags, ...]
    affinity: str = "legacy"


class Guest(_Value, frozen=True):
    """`packs` says that hosts try their fullest cells first, and `limited` that they apply their ratios to each."""

    cells: tuple[GuestCell, ...] = ()
    isolates_emulator: bool = False
    devices: tuple[GuestPciRequest, ...] = ()
    networks: Networks = Networks()
    packs: bool = False
    limited: bool = True
    providers: DeviceProviders = ()


class PagePool(_Value, frozen=True, array_like=True):
    size_kb: int
    total: int
    free: int


class HostCell(_Value, frozen=True):
    """Sets of CPUs are masks. `cores` are the siblings among `dedicated`, and `pages` go from small to large."""

    id: int
    memory_mb: int
    shared: int = 0
    dedicated: int = 0
    cores: tuple[int, ...] = ()
    pinned: int = 0
    shared_used: int = 0
    memory_used: int = 0
    pages: tuple[PagePool, ...] = ()
    socket: int | None = None
    networks: Networks = Networks()

    @property
    def free(self) -> int:
        return self.dedicated & ~self.pinned


class PciPool(_Value, frozen=True):
    """Free devices that are alike."""

    free: int
    tags: Tags
    cell: int | None = None


class HostNumaReport(_Value, frozen=True):
    """`pools` are in the order in which the host draws on them."""

    cells: tuple[HostCell, ...] = ()
    pools: tuple[PciPool, ...] = ()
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
