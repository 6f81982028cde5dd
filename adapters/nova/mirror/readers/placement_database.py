"""Cache of the resource providers and allocations in Placement's database."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import sqlalchemy as sa

from shardsched.adapters.nova.databases.connections import SourceDatabase
from shardsched.adapters.nova.databases.schemas import PLACEMENT
from shardsched.adapters.nova.mirror.readers.change_tracker import (
    ChangeTracker,
    DirtySet,
    ReadScope,
    RowChanges,
    TableCache,
)
from shardsched.adapters.nova.mirror.readers.write_times import WriteTimes, read_write_times
from shardsched.db.documents import encode
from shardsched.db.sql.database import rows_among
from shardsched.model.providers import SHARING_TRAIT, Provider, ProviderAmounts, SharingProvider
from shardsched.model.resources import Resource

T = TypeVar("T")

_providers = PLACEMENT.table("resource_providers")
_allocations = PLACEMENT.table("allocations")
_inventories = PLACEMENT.table("inventories")
_classes = PLACEMENT.table("resource_classes")
_traits = PLACEMENT.table("traits")
_provider_traits = PLACEMENT.table("resource_provider_traits")
_aggregates = PLACEMENT.table("placement_aggregates")
_links = PLACEMENT.table("resource_provider_aggregates")  # Each row links a provider to an aggregate.


def _provider_ids_in(table: sa.TableClause) -> sa.ColumnElement[str]:
    return sa.func.aggregate_strings(sa.cast(table.c.resource_provider_id, sa.String(20)), ",")


# Many providers have the same inventory or trait, so these queries return each one once, with its providers' ids.
_INVENTORY_COLUMNS = [_inventories.c[name] for name in ("resource_class_id", *Resource.__struct_fields__)]
_INVENTORIES = sa.select(_provider_ids_in(_inventories), *_INVENTORY_COLUMNS).group_by(*_INVENTORY_COLUMNS)
_TRAIT_NAME = sa.select(_traits.c.name).where(_traits.c.id == _provider_traits.c.trait_id).scalar_subquery()
_TRAITS = sa.select(_provider_ids_in(_provider_traits), _TRAIT_NAME).group_by(_provider_traits.c.trait_id)


class ResourceProvider(NamedTuple):
    uuid: str
    root_id: int
    parent_id: int | None
    resources: tuple[tuple[str, Resource], ...]  # Sorted by resource class.
    traits: frozenset[str]


class _ProviderRow(NamedTuple):
    id: int
    hash: int
    uuid: str
    root_id: int | None
    parent_id: int | None


class _AllocationRow(NamedTuple):
    id: int
    hash: int
    provider: int
    resource_class: int
    consumer: str
    used: int


class _PlacementChanges(NamedTuple):
    providers: RowChanges
    details: dict[int, ResourceProvider]
    allocations: RowChanges
    links: RowChanges
    classes: RowChanges
    aggregates: RowChanges


class PlacementCache:
    """A copy of Placement's tables. Callers name a provider by uuid. Internally, a provider's `key` is its row id."""

    def __init__(self, source: SourceDatabase) -> None:
        self.source = source
        # Any change to a provider's inventory or traits increments its generation. The generation stays the same when
        # an allocation is deleted, and may stay the same when the provider's aggregates change. Allocations and links
        # to aggregates are therefore tracked separately.
        provider = _providers.c
        tree = [provider.root_provider_id, provider.parent_provider_id]
        self._generations = ChangeTracker(
            provider.id, [provider.uuid, *tree], hash_columns=[provider.generation, *tree], row_type=_ProviderRow
        )
        allocation = _allocations.c
        # Placement replaces allocation rows and never updates them, so the hash need not cover every column. These two
        # columns can be read from one index.
        hash_columns = [allocation.resource_provider_id, allocation.used]
        columns = [
            allocation.resource_provider_id,
            allocation.resource_class_id,
            allocation.consumer_id,
            allocation.used,
        ]
        self._allocations = ChangeTracker(allocation.id, columns, hash_columns=hash_columns, row_type=_AllocationRow)
        # A link between a provider and an aggregate has no id column, so both ids are packed into one key.
        high_bits = sa.type_coerce(_links.c.aggregate_id * sa.literal_column(str(2**32)), sa.BigInteger)
        self._links = TableCache(high_bits + _links.c.resource_provider_id, list(_links.c), hash_columns=[])
        self._classes = TableCache(_classes.c.id, [_classes.c.name])
        self._aggregates = TableCache(_aggregates.c.id, [_aggregates.c.uuid])
        self._providers: dict[int, ResourceProvider] = {}
        self._id_by_uuid: dict[str, int] = {}
        self._trees: dict[int, set[int]] = {}
        self._sharing_ids: set[int] = set()
        self._aggregate_ids: dict[int, set[int]] = {}
        self._allocation_rows: dict[int, _AllocationRow] = {}
        self._by_consumer: dict[str, list[_AllocationRow]] = {}
        self._by_provider: dict[int, list[_AllocationRow]] = {}

    def refresh(self, dirty: DirtySet, scope: ReadScope) -> bool:
        """Read the changes, and add what they affect to `dirty`. Return whether any resource provider changed."""
        times = read_write_times(self.source) if scope.skips_idle_tables else {}
        changes = self.source.snapshot(
            lambda connection: self._read(connection, times, is_quick_pass=scope.is_quick_pass)
        )
        self._classes.update(changes.classes)
        self._aggregates.update(changes.aggregates)
        providers_changed = self._apply_providers(changes, dirty)
        self._apply_allocations(changes.allocations, dirty)
        old_links, new_links = self._links.update(changes.links)
        for link in old_links:
            self._aggregate_ids[link.resource_provider_id].discard(link.aggregate_id)
        for link in new_links:
            self._aggregate_ids.setdefault(link.resource_provider_id, set()).add(link.aggregate_id)
        dirty.nodes.update(self._root_uuid(link.resource_provider_id) for link in (*old_links, *new_links))
        return providers_changed

    def children(self, root_uuid: str) -> tuple[list[Provider], list[str]]:
        """Return the nested providers and their uuids, sorted so that equal trees give equal lists of providers."""
        root_id = self._id_by_uuid.get(root_uuid, -1)
        by_parent: dict[int | None, list[int]] = {}
        for key in self._trees.get(root_id, ()):
            by_parent.setdefault(self._providers[key].parent_id, []).append(key)
        ids, children = [root_id], []
        # The loop appends to `ids`, and so visits the tree breadth first.
        for position, parent_id in enumerate(ids):
            if parent_id not in by_parent:
                continue
            siblings = [(self._as_provider(key, position), key) for key in by_parent[parent_id]]
            for child, key in sorted(siblings, key=lambda pair: (encode(pair[0]), pair[1])):
                children.append(child)
                ids.append(key)
        return children, [self._providers[key].uuid for key in ids[1:]]

    @property
    def has_sharing_providers(self) -> bool:
        return bool(self._sharing_ids)

    def sharing_providers(self, held: Mapping[str, ProviderAmounts]) -> tuple[SharingProvider, ...]:
        """Return the sharing providers. Their usage leaves out the allocations that are also in `held`.

        `held` has each consumer's holds (temporary claims). Workers add the holds to the usage themselves, so those
        amounts would otherwise be counted twice.
        """
        counted_twice: Counter[tuple[str, str]] = Counter()
        for consumer, amounts in held.items():
            allocated = Counter({(uuid, name): amount for _, uuid, name, amount in self.allocations(consumer)})
            counted_twice += allocated & Counter(dict(amounts))

        def describe(key: int) -> SharingProvider:
            uuid, ancestors, ancestor = self._providers[key].uuid, [], self._providers[key]
            while ancestor.parent_id in self._providers:
                ancestor = self._providers[ancestor.parent_id]
                ancestors.append(ancestor.uuid)
            used = tuple((name, it - counted_twice[uuid, name]) for name, it in sorted(self.usage(uuid)[0].items()))
            return SharingProvider(uuid, self._as_provider(key, 0), used, tuple(ancestors))

        return tuple(map(describe, sorted(self._sharing_ids)))

    def root_provider(self, uuid: str) -> ResourceProvider | None:
        return self._providers.get(self._id_by_uuid.get(uuid, -1))

    def aggregates(self, uuid: str) -> list[str]:
        return self._aggregates_of(self._id_by_uuid.get(uuid, -1))

    def non_root_classes(self) -> set[str]:
        """Return the resource classes that some nested or sharing provider has in its inventory."""
        non_roots = (it for key, it in self._providers.items() if it.root_id != key or key in self._sharing_ids)
        return {name for provider in non_roots for name, _ in provider.resources}

    def consumers(self) -> Collection[str]:
        return self._by_consumer.keys()

    def root_id_of(self, consumer: str) -> int:
        """Return the root provider's id for the consumer's first allocation, or 0. The root is usually a node."""
        rows = self._by_consumer.get(consumer)
        provider = self._providers.get(rows[0].provider) if rows else None
        return provider.root_id if provider else 0

    def allocations(self, consumer: str) -> Iterator[tuple[str, str, str, int]]:
        """Yield (root provider's uuid, provider's uuid, resource class, amount)."""
        for row in self._by_consumer.get(consumer, ()):
            root, resource_class = self._root_uuid(row.provider), self._classes.rows[row.resource_class].name
            if root:
                yield root, self._providers[row.provider].uuid, resource_class, row.used

    def usage(self, uuid: str) -> tuple[dict[str, int], int]:
        """Return the amounts allocated from the provider itself, and the number of its consumers."""
        rows = self._by_provider.get(self._id_by_uuid.get(uuid, -1), ())
        used: dict[str, int] = {}
        for allocation in rows:
            name = self._classes.rows[allocation.resource_class].name
            used[name] = used.get(name, 0) + allocation.used
        return used, len({allocation.consumer for allocation in rows})

    def consumers_on(self, root_uuids: Iterable[str]) -> set[str]:
        root_ids = (self._id_by_uuid.get(uuid, -1) for uuid in root_uuids)
        return self._consumers_of(key for root_id in root_ids for key in self._trees.get(root_id, ()))

    def _as_provider(self, key: int, parent_position: int) -> Provider:
        provider = self._providers[key]
        aggregates, sharing_uuid = (
            frozenset(self._aggregates_of(key)),
            provider.uuid if key in self._sharing_ids else "",
        )
        return Provider(provider.resources, provider.traits, aggregates, parent_position, sharing_uuid)

    def _aggregates_of(self, provider_id: int) -> list[str]:
        return [self._aggregates.rows[key].uuid for key in self._aggregate_ids.get(provider_id, ())]

    def _consumers_of(self, providers: Iterable[int]) -> set[str]:
        return {allocation.consumer for key in providers for allocation in self._by_provider.get(key, ())}

    def _read(self, connection: sa.Connection, times: WriteTimes, *, is_quick_pass: bool) -> _PlacementChanges:
        trackers = (self._generations, self._classes, self._links, self._aggregates)
        providers, classes, links, aggregates = (it.read_changes(connection, times) for it in trackers)
        # A new allocation increments its provider's generation. If no provider has changed, allocations can only have
        # been deleted. If their count is also the same, none has changed.
        if (
            is_quick_pass
            and not (providers.rows or providers.deleted_ids)
            and self._allocations.has_same_count(connection)
        ):
            allocations = RowChanges()
        else:
            allocations = self._allocations.read_changes(connection, times)
        names = {row.id: row.name for row in (*self._classes.rows.values(), *classes.rows)}
        details = _read_providers(connection, providers.rows, names, is_first_read=not self._providers)
        return _PlacementChanges(providers, details, allocations, links, classes, aggregates)

    def _apply_allocations(self, changes: RowChanges, dirty: DirtySet) -> None:
        self._allocations.mark_seen(changes)
        cached, new_rows = self._allocation_rows, {row.id: row for row in changes.rows}
        old_rows = [cached.pop(key) for key in (*changes.deleted_ids, *new_rows) if key in cached]
        cached.update(new_rows)
        for row in old_rows:
            self._by_provider[row.provider].remove(row)
            self._by_consumer[row.consumer].remove(row)
            if not self._by_consumer[row.consumer]:
                del self._by_consumer[row.consumer]
        for row in changes.rows:
            self._by_consumer.setdefault(row.consumer, []).append(row)
            self._by_provider.setdefault(row.provider, []).append(row)
        dirty.instances.update([row.consumer for row in (*old_rows, *changes.rows)])
        # A new allocation also changes its node's gauges, which are values such as `free_ram_mb`.
        dirty.gauges.update(map(self._root_uuid, {row.provider for row in (*old_rows, *changes.rows)}))

    def _apply_providers(self, changes: _PlacementChanges, dirty: DirtySet) -> bool:
        self._generations.mark_seen(changes.providers)
        # Most generation increments come from new allocations, and leave the provider itself unchanged.
        changed = {key: new for key, new in changes.details.items() if new != self._providers.get(key)}
        stale_ids = (*changes.providers.deleted_ids, *changed)
        replaced = {key: self._providers[key] for key in stale_ids if key in self._providers}
        dirty.nodes.update(map(self._root_uuid, replaced))
        for key, old in replaced.items():
            del self._providers[key], self._id_by_uuid[old.uuid]
            self._trees[old.root_id].discard(key)
            self._sharing_ids.discard(key)
        for key, new in changed.items():
            self._providers[key], self._id_by_uuid[new.uuid] = new, key
            self._trees.setdefault(new.root_id, set()).add(key)
            if SHARING_TRAIT in new.traits:
                self._sharing_ids.add(key)
        dirty.nodes.update(map(self._root_uuid, changed))
        # A provider counts as moved if its `uuid` or `root_id` has changed. `[:2]` selects those two fields.
        moved = (key for key, old in replaced.items() if key in changed and changed[key][:2] != old[:2])
        dirty.instances.update(self._consumers_of(moved))
        return bool(changed or replaced)

    def _root_uuid(self, key: int) -> str:
        provider = self._providers.get(key)
        root = provider and self._providers.get(provider.root_id)
        return root.uuid if root else ""


def _read_providers(
    connection: sa.Connection, rows: Sequence[_ProviderRow], classes: dict[int, str], *, is_first_read: bool
) -> dict[int, ResourceProvider]:
    provider_ids = None if is_first_read else [row.id for row in rows]
    inventories = rows_among(connection, _INVENTORIES, _inventories.c.resource_provider_id, provider_ids)
    listed = [(ids, (classes[class_id], Resource(*fields))) for ids, class_id, *fields in inventories]
    resources = _by_provider(sorted(listed, key=lambda pair: pair[1][0]))
    traits = _by_provider(rows_among(connection, _TRAITS, _provider_traits.c.resource_provider_id, provider_ids))
    # Equal trait sets share one object, because a cloud has few kinds of host and each has about a hundred traits.
    interned: dict[frozenset[str], frozenset[str]] = {}
    details = {}
    for key, _, uuid, root_id, parent_id in rows:
        names = frozenset(traits.get(key, ()))
        names = interned.setdefault(names, names)
        details[key] = ResourceProvider(uuid, root_id or key, parent_id, tuple(resources.get(key, ())), names)
    return details


def _by_provider(values: Iterable[tuple[str, T]]) -> Mapping[int, list[T]]:
    """Return each provider's values, in order. Each value comes with its providers' ids, separated by commas."""
    by_provider = defaultdict(list)
    for ids, value in values:
        for key in map(int, ids.split(",")):
            by_provider[key].append(value)
    return by_provider
