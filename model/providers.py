"""Placement's nested and sharing resource providers, and the request groups that they supply."""

import functools
from typing import Final

import msgspec

from shardsched.model.resources import Resource

SHARING_TRAIT: Final = "MISC_SHARES_VIA_AGGREGATE"

ProviderAmounts = tuple[tuple[tuple[str, str], int], ...]
"""Amounts by provider uuid and resource class, in sorted order."""


class _FrozenStruct(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """The base class of this module's types. They are immutable and hashable, so that they can be cache keys."""


class Provider(_FrozenStruct, frozen=True):
    """A resource provider without its uuid, so that nodes with identical devices have equal providers."""

    resources: tuple[tuple[str, Resource], ...] = ()
    traits: frozenset[str] = frozenset()
    aggregates: frozenset[str] = frozenset()
    # 0 if the parent is the root provider. Otherwise the parent's position, from 1, among the node's nested providers.
    parent: int = 0
    # This provider's own uuid if it is a sharing provider, and otherwise empty.
    sharing_uuid: str = msgspec.field(default="", name="shared_as")


class SharingProvider(_FrozenStruct, frozen=True):
    """A provider, such as shared storage, that offers its resources to every provider tree in its aggregates."""

    uuid: str
    provider: Provider
    used: tuple[tuple[str, int], ...] = ()  # The usage by resource class.
    ancestors: tuple[str, ...] = ()  # The uuids of the providers above this one in its own tree.


class RequestGroup(_FrozenStruct, frozen=True):
    resources: tuple[tuple[str, int], ...] = ()
    required: tuple[frozenset[str], ...] = ()  # At least one trait of each set is required.
    forbidden: frozenset[str] = frozenset()
    member_of: tuple[frozenset[str], ...] = ()  # At least one aggregate of each set is required.
    not_member_of: frozenset[str] = frozenset()
    in_tree: str = ""
    device: int | None = None  # The index in `Guest.devices` of the PCI request that this group is for.


class ProviderQuery(_FrozenStruct, frozen=True):
    """The query that Nova would send to Placement's GET /allocation_candidates.

    The suffixes of the request groups are left out, so they do not affect whether two queries are equal. The first
    group is the unsuffixed one, whose resource classes can come from different providers. Every other group is
    supplied by a single provider.
    """

    groups: tuple[RequestGroup, ...]
    isolate: bool = False
    same_subtree: tuple[tuple[int, ...], ...] = ()  # Sets of positions in `groups`.
    # The resource classes that only a root provider can supply. Their totals are in `Request.resources`, so they
    # are checked and claimed through that field and not through this query.
    root_classes: frozenset[str] = frozenset()


class ProviderAllocation(_FrozenStruct, frozen=True):
    """An allocation request on one node. `mappings` has the providers of each of the query's groups."""

    node: str
    amounts: ProviderAmounts
    mappings: tuple[tuple[str, ...], ...]


@functools.lru_cache(maxsize=4096)
def decode_child_providers(text: str | None) -> tuple[Provider, ...]:
    """Decode a node's nested providers from their stored JSON."""
    return msgspec.json.decode(text or "[]", type=tuple[Provider, ...])


def total_capacity(children: tuple[Provider, ...]) -> dict[str, int]:
    totals: dict[str, int] = {}
    for child in children:
        for name, resource in child.resources:
            totals[name] = totals.get(name, 0) + resource.capacity
    return totals


def totals_by_class(amounts: ProviderAmounts) -> dict[str, int]:
    totals: dict[str, int] = {}
    for (_, name), amount in amounts:
        totals[name] = totals.get(name, 0) + amount
    return totals
