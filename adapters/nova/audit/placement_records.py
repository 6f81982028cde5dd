"""Reads every allocation and resource provider from Placement's database."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Final, NamedTuple

import sqlalchemy as sa

from shardsched.adapters.nova.databases.schemas import PLACEMENT
from shardsched.model.providers import SHARING_TRAIT

_providers = PLACEMENT.table("resource_providers").c
_allocations = PLACEMENT.table("allocations").c
_inventories = PLACEMENT.table("inventories").c
_classes = PLACEMENT.table("resource_classes").c
_traits = PLACEMENT.table("traits").c
_provider_traits = PLACEMENT.table("resource_provider_traits").c
_provider_aggregates = PLACEMENT.table("resource_provider_aggregates").c
_consumers = PLACEMENT.table("consumers").c
_consumer_types = PLACEMENT.table("consumer_types").c

_ALLOCATIONS: Final = sa.select(
    _allocations.consumer_id, _allocations.resource_provider_id, _allocations.resource_class_id, _allocations.used
)
_INVENTORIES: Final = sa.select(_inventories.resource_provider_id, _inventories.resource_class_id)
_AGGREGATES: Final = sa.select(_provider_aggregates.resource_provider_id, _provider_aggregates.aggregate_id)
_CONSUMER_TYPES: Final = sa.select(_consumers.uuid, _consumer_types.name).where(
    _consumers.consumer_type_id == _consumer_types.id
)
_WITH_TRAIT: Final = sa.select(_provider_traits.resource_provider_id).where(_provider_traits.trait_id == _traits.id)


class ProviderRecord(NamedTuple):
    uuid: str
    name: str
    root: str  # The UUID of the root of its tree.
    classes: set[str]  # The resource classes in its inventory.
    aggregates: set[int]
    is_sharing: bool
    is_compute_node: bool  # Whether it has the trait COMPUTE_NODE, which nova-compute gives to its root providers.


class PlacementRecords(NamedTuple):
    providers: Mapping[str, ProviderRecord]
    allocations: Mapping[str, Mapping[str, Mapping[str, int]]]  # By consumer, provider and resource class.
    consumer_types: Mapping[str, str]  # By consumer. Nova's consumers are absent, because Nova gives them no type.


def read_placement_records(connection: sa.Connection) -> PlacementRecords:
    class_names = dict(connection.execute(sa.select(_classes.id, _classes.name)).all())
    sharing_ids = set(connection.scalars(_WITH_TRAIT.where(_traits.name == SHARING_TRAIT)))
    compute_ids = set(connection.scalars(_WITH_TRAIT.where(_traits.name == "COMPUTE_NODE")))
    rows = connection.execute(sa.select(_providers.id, _providers.uuid, _providers.name, _providers.root_provider_id))
    by_id = {row.id: row for row in rows}
    providers = {
        provider_id: ProviderRecord(
            uuid=row.uuid,
            name=row.name,
            root=by_id.get(row.root_provider_id, row).uuid,
            classes=set(),
            aggregates=set(),
            is_sharing=provider_id in sharing_ids,
            is_compute_node=provider_id in compute_ids,
        )
        for provider_id, row in by_id.items()
    }
    # Placement's tables have no foreign keys to their providers, so a row may have outlived its provider.
    for provider_id, class_id in connection.execute(_INVENTORIES):
        if provider_id in providers:
            providers[provider_id].classes.add(class_names[class_id])
    for provider_id, aggregate in connection.execute(_AGGREGATES):
        if provider_id in providers:
            providers[provider_id].aggregates.add(aggregate)
    allocations: dict[str, dict[str, dict[str, int]]] = defaultdict(dict)
    for consumer, provider_id, class_id, used in connection.execute(_ALLOCATIONS):
        if provider_id in providers:
            allocations[consumer].setdefault(providers[provider_id].uuid, {})[class_names[class_id]] = used
    types = dict(connection.execute(_CONSUMER_TYPES).all())
    return PlacementRecords({provider.uuid: provider for provider in providers.values()}, dict(allocations), types)
