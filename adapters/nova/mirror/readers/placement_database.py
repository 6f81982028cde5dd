"""Placement's providers and allocations, as its database has them."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from shardsched.adapters.nova.mirror.readers.change_tracker import Changes, Copy, Tracker
from shardsched.adapters.nova.mirror.readers.connections import Source, table
from shardsched.db.sql.database import rows_among
from shardsched.model.inventory import Resource

_providers = table("resource_providers", "id uuid generation root_provider_id")
_allocations = table("allocations", "id resource_provider_id resource_class_id consumer_id used")
_inventories = table(
    "inventories", "resource_provider_id resource_class_id total reserved allocation_ratio min_unit max_unit step_size"
)
_classes = table("resource_classes", "id name")
_traits = table("traits", "id name")
_provider_traits = table("resource_provider_traits", "resource_provider_id trait_id")
_aggregates = table("placement_aggregates", "id uuid")
_links = table("resource_provider_aggregates", "resource_provider_id aggregate_id")

_TRAITS = sa.select(_provider_traits.c.resource_provider_id, _traits.c.name).join_from(
    _provider_traits, _traits, _provider_traits.c.trait_id == _traits.c.id
)


class Provider(NamedTuple):
    uuid: str
    root: int
    resources: dict[str, Resource]
    traits: frozenset[str]


class Share(NamedTuple):
    """A row of `allocations`."""

    consumer: str
    provider: int
    resource_class: int
    used: int


class Touched(NamedTuple):
    """The uuids of the trees whose facts changed, the consumers whose allocations did, and the trees of those."""

    roots: set[str]
    consumers: set[str]
    recounted: set[str]


class _Reading(NamedTuple):
    providers: Changes
    details: dict[int, Provider]
    allocations: Changes
    links: Changes
    classes: Changes
    aggregates: Changes


class PlacementCopy:
    def __init__(self, source: Source) -> None:
        self._source = source
        # Every change to a provider's inventory or traits raises its generation. A release does not, nor need a
        # change of aggregates, so those tables are followed in their own right.
        self._generations = Tracker(_providers.c.id, list(_providers.c)[1:])
        share = _allocations.c
        # An allocation is never updated, only deleted and made anew, and these witnesses are all in one index.
        witnesses = [share.resource_provider_id, share.used]
        self._allocations = Tracker(share.id, list(share)[1:], witnesses=witnesses)
        high = sa.type_coerce(_links.c.aggregate_id * sa.literal_column(str(2**32)), sa.BigInteger)
        pair = high + _links.c.resource_provider_id
        self._links = Copy(pair, list(_links.c), witnesses=[])
        self._classes = Copy(_classes.c.id, [_classes.c.name])
        self._aggregates = Copy(_aggregates.c.id, [_aggregates.c.uuid])
        self._providers: dict[int, Provider] = {}
        self._id_of: dict[str, int] = {}
        self._trees: dict[int, set[int]] = {}
        self._aggregates_of: dict[int, set[int]] = {}
        self._shares: dict[int, Share] = {}
        self._of_consumer: dict[str, list[Share]] = {}
        self._of_provider: dict[int, list[Share]] = {}

    def refresh(self) -> Touched:
        reading = self._source.snapshot(self._read)
        touched = Touched(set(), set(), set())
        self._classes.update(reading.classes)
        self._aggregates.update(reading.aggregates)
        self._take_providers(reading, touched)
        self._take_allocations(reading.allocations, touched)
        left, joined = self._links.update(reading.links)
        for link in left:
            self._aggregates_of[link.resource_provider_id].discard(link.aggregate_id)
        for link in joined:
            self._aggregates_of.setdefault(link.resource_provider_id, set()).add(link.aggregate_id)
        touched.roots.update(self._root_of(link.resource_provider_id) for link in (*left, *joined))
        return touched

    def root(self, uuid: str) -> Provider | None:
        return self._providers.get(self._id_of.get(uuid, -1))

    def aggregates(self, uuid: str) -> list[str]:
        return [self._aggregates.rows[key].uuid for key in self._aggregates_of.get(self._id_of.get(uuid, -1), ())]

    def classes_off_root(self, sharing_trait: str) -> set[str]:
        """The classes of which a nested or a sharing provider has an inventory."""
        return {
            name
            for key, provider in self._providers.items()
            if provider.root != key or sharing_trait in provider.traits
            for name in provider.resources
        }

    def consumers(self) -> Collection[str]:
        return self._of_consumer.keys()

    def allocations(self, consumer: str) -> Iterator[tuple[str, bool, str, int]]:
        """For each: the uuid of its tree's root, whether it is on that root, its class and its amount."""
        for share in self._of_consumer.get(consumer, ()):
            root = self._root_of(share.provider)
            yield (
                root,
                self._id_of.get(root) == share.provider,
                self._classes.rows[share.resource_class].name,
                share.used,
            )

    def use_of(self, uuid: str) -> tuple[dict[str, int], int]:
        """What is allocated of a provider itself, and to how many consumers."""
        shares = self._of_provider.get(self._id_of.get(uuid, -1), ())
        used: dict[str, int] = {}
        for share in shares:
            name = self._classes.rows[share.resource_class].name
            used[name] = used.get(name, 0) + share.used
        return used, len({share.consumer for share in shares})

    def consumers_on(self, root_uuids: Iterable[str]) -> set[str]:
        return self._consumers_of(key for uuid in root_uuids for key in self._trees.get(self._id_of.get(uuid, -1), ()))

    def _consumers_of(self, providers: Iterable[int]) -> set[str]:
        return {share.consumer for key in providers for share in self._of_provider.get(key, ())}

    def _read(self, connection: sa.Connection) -> _Reading:
        providers, classes = self._generations.changes(connection), self._classes.changes(connection)
        names = {row.id: row.name for row in (*self._classes.rows.values(), *classes.rows)}
        details = _details(connection, providers.rows, names, everything=not self._providers)
        others = (self._allocations.changes(connection), self._links.changes(connection))
        return _Reading(providers, details, *others, classes, self._aggregates.changes(connection))

    def _take_allocations(self, changes: Changes, touched: Touched) -> None:
        self._allocations.accept(changes)
        providers: set[int] = set()
        for key in (*changes.gone, *(row[0] for row in changes.rows)):
            if share := self._shares.pop(key, None):
                touched.consumers.add(share.consumer)
                providers.add(share.provider)
                self._of_provider[share.provider].remove(share)
                self._of_consumer[share.consumer].remove(share)
                if not self._of_consumer[share.consumer]:
                    del self._of_consumer[share.consumer]
        for key, _, provider, resource_class, consumer, used in changes.rows:
            share = self._shares[key] = Share(consumer, provider, resource_class, used)
            self._of_consumer.setdefault(consumer, []).append(share)
            self._of_provider.setdefault(provider, []).append(share)
            touched.consumers.add(consumer)
            providers.add(provider)
        touched.recounted.update(map(self._root_of, providers))

    def _take_providers(self, reading: _Reading, touched: Touched) -> None:
        self._generations.accept(reading.providers)
        # Most new generations come from claims, and change nothing here.
        differing = {key: new for key, new in reading.details.items() if new != self._providers.get(key)}
        going = {key: self._providers[key] for key in (*reading.providers.gone, *differing) if key in self._providers}
        touched.roots.update(map(self._root_of, going))
        for key, old in going.items():
            del self._providers[key], self._id_of[old.uuid]
            self._trees[old.root].discard(key)
        for key, new in differing.items():
            self._providers[key], self._id_of[new.uuid] = new, key
            self._trees.setdefault(new.root, set()).add(key)
        touched.roots.update(map(self._root_of, differing))
        regrafted = (key for key, old in going.items() if key in differing and differing[key][:2] != old[:2])
        touched.consumers.update(self._consumers_of(regrafted))

    def _root_of(self, key: int) -> str:
        provider = self._providers.get(key)
        root = provider and self._providers.get(provider.root)
        return root.uuid if root else ""


def _details(
    connection: sa.Connection, rows: Sequence[Any], classes: dict[int, str], *, everything: bool
) -> dict[int, Provider]:
    among = None if everything else [row.id for row in rows]
    resources: dict[int, dict[str, Resource]] = {}
    for key, class_id, *fields in rows_among(
        connection, sa.select(_inventories), _inventories.c.resource_provider_id, among
    ):
        resources.setdefault(key, {})[classes[class_id]] = Resource(*fields)
    traits: dict[int, list[str]] = {}
    for key, name in rows_among(connection, _TRAITS, _provider_traits.c.resource_provider_id, among):
        traits.setdefault(key, []).append(name)
    # A fleet has few kinds of host, each with some hundred traits.
    shared: dict[frozenset[str], frozenset[str]] = {}
    details = {}
    for row in rows:
        its = frozenset(traits.get(row.id, ()))
        root = row.root_provider_id or row.id
        details[row.id] = Provider(row.uuid, root, resources.get(row.id, {}), shared.setdefault(its, its))
    return details
