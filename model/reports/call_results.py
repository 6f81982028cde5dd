"""The results of the calls that list hosts and allocations, report inventory, release instances and remove hosts."""

from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import msgspec

from shardsched.model.decision import DeviceShare

Row = TypeVar("Row")


class HostRow(msgspec.Struct, frozen=True):
    name: str
    shard: str
    enabled: bool
    instances: int
    capacity: dict[str, int]
    used: dict[str, int]
    traits: tuple[str, ...]
    labels: dict[str, str]
    aggregates: tuple[str, ...]
    taints: tuple[str, ...] = ()
    conditions: tuple[str, ...] = ()
    states: tuple[str, ...] = ()  # The ways in which the host is out of service, from `model/hosts/host_states.py`.


class Allocation(msgspec.Struct, frozen=True, omit_defaults=True):
    """An instance's claim on one host.

    `state` is `placed`, `leased` (placed, but not yet confirmed) or `target` (a move's destination). A claim for
    Nova can also be `held` (a temporary reservation) or `left` (still allocated on the instance's previous host). An
    unconfirmed claim ends at `expires_at`. See `db/claim_states.py`.
    """

    instance: str
    host: str
    shard: str
    resources: dict[str, int]
    request_id: str
    project: str | None
    group: str | None
    state: str
    expires_at: float | None
    cpusets: dict[str, str] = {}
    cpu_shares: dict[str, int] = {}
    memory_nodes: str = ""
    huge_pages: dict[str, int] = {}
    devices: tuple[DeviceShare, ...] = ()


class HostCpus(msgspec.Struct, frozen=True):
    """A host's current CPU sets, in Linux's list format. `instances` has each instance's CPUs by pool name."""

    host: str
    reserved: str
    shared: str
    exclusive: str
    instances: dict[str, dict[str, str]]


class Page(msgspec.Struct, Generic[Row], frozen=True):
    """One page of rows. Pass `marker` to the next call to get the next page. On the last page, `marker` is None."""

    items: tuple[Row, ...]
    marker: str | None


class Released(msgspec.Struct, frozen=True, tag_field="status", tag="ok"):
    released: tuple[str, ...]
    unknown: tuple[str, ...]


class Reported(msgspec.Struct, frozen=True, tag_field="status", tag="ok"):
    """The result of `report`. `changed` counts the new or modified items. Other numbers count all reported items."""

    hosts: int
    aggregates: int
    changed: int
    warnings: tuple[str, ...]
    images: int = 0
    daemon_sets: int = 0


class Removed(msgspec.Struct, frozen=True, tag_field="status", tag="ok"):
    hosts: tuple[str, ...]
    aggregates: tuple[str, ...]
    unknown: tuple[str, ...]
    daemon_sets: tuple[str, ...] = ()


def all_rows(fetch: Callable[[str | None], Page[Row]]) -> Iterator[Row]:
    """Yield the rows of every page. `fetch` takes a marker, or None for the first page."""
    page = fetch(None)
    yield from page.items
    while page.marker is not None:
        page = fetch(page.marker)
        yield from page.items
