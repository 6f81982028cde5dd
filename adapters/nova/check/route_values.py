"""Reads the flavors, projects, zones, resource classes and traits that a Nova cloud has.

`config check` compares the values in the configured routes with them.
"""

from contextlib import closing

import sqlalchemy as sa

from shardsched.adapters.nova.databases.connections import open_api, open_placement
from shardsched.adapters.nova.databases.schemas import API, PLACEMENT
from shardsched.conf.routing.unmatched_patterns import KnownValues
from shardsched.conf.settings import NovaSettings
from shardsched.model.hosts.inventory import ZONE_KEY


def read_route_values(settings: NovaSettings) -> KnownValues:
    """Read the values from Nova's and Placement's databases. Raises Unreachable.

    shardsched's own copy of the cloud is not used, because it may still be empty.
    """
    with closing(open_api(settings)) as api, closing(open_placement(settings)) as placement:
        values = api.snapshot(_read_nova_values) | placement.snapshot(_read_placement_values)
    values["zone"].add(settings.requests.default_availability_zone)
    return values


def _read_nova_values(connection: sa.Connection) -> dict[str, set[str]]:
    metadata, extra_specs = API.table("aggregate_metadata").c, API.table("flavor_extra_specs").c
    queries = {
        "flavor": sa.select(API.table("flavors").c.name),
        "project": sa.select(API.table("instance_mappings").c.project_id).distinct(),
        "zone": sa.select(metadata.value).where(metadata["key"] == ZONE_KEY),
    }
    values = {key: set(filter(None, connection.scalars(query))) for key, query in queries.items()}
    pairs = connection.execute(sa.select(extra_specs["key"], extra_specs.value))
    return values | {"extra_specs": {f"{key}={value}" for key, value in pairs}}


def _read_placement_values(connection: sa.Connection) -> dict[str, set[str]]:
    def names_in_use(table: str, referring_table: str, column: str) -> set[str]:
        names, used_ids = PLACEMENT.table(table).c, sa.select(PLACEMENT.table(referring_table).c[column])
        return set(connection.scalars(sa.select(names.name).where(names.id.in_(used_ids))))

    return {
        "resources": names_in_use("resource_classes", "inventories", "resource_class_id"),
        "traits": names_in_use("traits", "resource_provider_traits", "trait_id"),
    }
