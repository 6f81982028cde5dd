"""Adds nested and sharing providers to a seeded fleet, with the traits, aggregates and usage that `Host` lacks."""

from dataclasses import dataclass, field

from stack.fleet import inventory_of, uuid_of


@dataclass
class ExtraProvider:
    """A provider named `name`. If a seeded node has that name, its provider gets the traits, aggregates and usage."""

    name: str
    parent: str | None = None
    resources: dict = field(default_factory=dict)
    traits: tuple = ()
    aggregates: tuple = ()
    used: dict = field(default_factory=dict)


def add_providers(fleet, providers):
    """Insert the providers in order, so a parent must come before its children."""
    class_ids = fleet._ids("resource_classes", {name for each in providers for name in each.resources})
    trait_ids = fleet._ids("traits", {trait for each in providers for trait in each.traits})
    with fleet.connect("placement") as connection:
        run = connection.exec_driver_sql
        listed = run("SELECT name, id, root_provider_id FROM resource_providers").all()
        ids, roots = {row[0]: row[1] for row in listed}, {row[0]: row[2] for row in listed}
        aggregate_ids = dict(run("SELECT uuid, id FROM placement_aggregates").all())
        for uuid in {uuid_of(name) for each in providers for name in each.aggregates} - aggregate_ids.keys():
            aggregate_ids[uuid] = run("INSERT INTO placement_aggregates (uuid) VALUES (%s)", (uuid,)).lastrowid
        new_rows, inventories, traits, links, allocations = [], [], [], [], []
        for each in providers:
            if each.name not in ids:
                key = ids[each.name] = len(ids) + 1
                roots[each.name] = roots.get(each.parent, key)
                new_rows.append((key, uuid_of(each.name), each.name, 1, roots[each.name], ids.get(each.parent)))
                for name, fields in inventory_of(each.resources).items():
                    inventories.append((key, class_ids[name], *(fields[column] for column in _INVENTORY.split())))
            key = ids[each.name]
            traits += [(key, trait_ids[trait]) for trait in each.traits]
            links += [(key, aggregate_ids[uuid_of(name)]) for name in each.aggregates]
            allocations += [(key, class_ids[it], uuid_of(f"on.{each.name}"), used) for it, used in each.used.items()]
        run("SET foreign_key_checks = 0")
        for table, columns, rows in (
            ("resource_providers", "id uuid name generation root_provider_id parent_provider_id", new_rows),
            ("inventories", f"resource_provider_id resource_class_id {_INVENTORY}", inventories),
            ("resource_provider_traits", "resource_provider_id trait_id", traits),
            ("resource_provider_aggregates", "resource_provider_id aggregate_id", links),
            ("allocations", "resource_provider_id resource_class_id consumer_id used", allocations),
        ):
            if rows:
                names = columns.split()
                run(f"INSERT INTO {table} ({', '.join(names)}) VALUES ({', '.join(['%s'] * len(names))})", rows)
            if len(rows) > 1000:
                run(f"ANALYZE TABLE {table}")
        # Placement cannot list a provider that has no timestamp.
        run("UPDATE resource_providers SET created_at = NOW() WHERE created_at IS NULL")


_INVENTORY = "total reserved allocation_ratio min_unit max_unit step_size"
