"""Writes the flavors, RequestSpecs and server groups that nova-api would have stored for a seeded fleet."""

from oslo_serialization import jsonutils

_DATA = "nova_object.data"
_TABLES = ("flavor_extra_specs", "flavors", "instance_group_member", "instance_group_policy", "instance_groups")


def store_flavors(fleet, flavors):
    """Store flavors, given as {name: (resources, extra specs)}."""
    columns = "id, flavorid, name, vcpus, memory_mb, root_gb, ephemeral_gb, swap"
    with fleet.connect("api") as api:
        for key, (name, (resources, extra_specs)) in enumerate(flavors.items(), 1):
            row = (key, key, name, resources["VCPU"], resources["MEMORY_MB"], resources["DISK_GB"])
            api.exec_driver_sql(f"INSERT INTO flavors ({columns}) VALUES (%s, %s, %s, %s, %s, %s, 0, 0)", row)
            for pair in extra_specs.items():
                insert = "INSERT INTO flavor_extra_specs (flavor_id, `key`, value) VALUES (%s, %s, %s)"
                api.exec_driver_sql(insert, (key, *pair))


def store_specs(fleet, primitives):
    """Store serialized RequestSpecs, and the groups that they name."""
    specs, groups, members = [], {}, []
    for primitive in primitives:
        instance = primitive[_DATA]["instance_uuid"]
        specs.append((instance, jsonutils.dumps(primitive)))
        if group := primitive[_DATA]["instance_group"]:
            key, _ = groups.setdefault(group[_DATA]["uuid"], (len(groups) + 1, group[_DATA]["policy"]))
            members.append((key, instance))
    with fleet.connect("api") as api:
        for table, rows in (
            ("request_specs (instance_uuid, spec)", specs),
            ("instance_groups (id, uuid)", [(key, uuid) for uuid, (key, _) in groups.items()]),
            ("instance_group_policy (group_id, policy)", list(groups.values())),
            ("instance_group_member (group_id, instance_uuid)", members),
        ):
            if rows:
                api.exec_driver_sql(f"INSERT INTO {table} VALUES (%s, %s)", rows)


def delete_stored(fleet):
    with fleet.connect("api") as api:
        for table in _TABLES:
            api.exec_driver_sql(f"DELETE FROM {table}")
    fleet.record_release()
