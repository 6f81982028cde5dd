"""A fleet that exists only as rows in Nova's and Placement's databases. Placement is the only service that runs."""

import collections
import datetime
import json
from concurrent.futures import ThreadPoolExecutor

from oslo_serialization import jsonutils

from stack.deployment import Deployment, describe
from stack.fleet import CELLS, USER, inventory_of, uuid_of
from stack.rpc import primitive_of, request_spec

_DEFAULT_TRAITS = ("COMPUTE_NODE", "COMPUTE_IMAGE_TYPE_RAW", "OWNER_NOVA")
_CELL_TABLES = ("services", "compute_nodes", "instances")
_TABLES = {
    "api": ("host_mappings", "instance_mappings", "aggregates", "aggregate_hosts", "aggregate_metadata"),
    "placement": (
        *("resource_providers", "inventories", "resource_provider_traits"),
        *("placement_aggregates", "resource_provider_aggregates"),
        *("projects", "users", "consumers", "allocations"),
    ),
} | dict.fromkeys(CELLS, _CELL_TABLES)


class SeededFleet(Deployment):
    def seed(self, hosts, aggregates=()):
        """Replace the fleet and every allocation. nova-scheduler reads aggregates once, so start it afterwards.

        Row ids restart from 1, which never happens in a real cloud, so any mirror of these databases must also be
        recreated.
        """
        children = [resources for host in hosts for resources in host.children.values()]
        classes = {name for resources in [*(host.resources for host in hosts), *children] for name in resources}
        traits = {trait for host in hosts for trait in host.traits}
        rows = _Rows(self._ids("resource_classes", classes), self._ids("traits", traits), self._cell_ids())
        for host in hosts:
            rows.add_host(host)
        for aggregate in aggregates:
            rows.add_aggregate(aggregate)
        with ThreadPoolExecutor() as pool:
            for filling in [pool.submit(self._fill, database, rows) for database in _TABLES]:
                filling.result()

    def record_release(self):
        """Write the rows that a conductor and a boot would have left, which show the cloud's release."""
        conductor = {"host": "controller", "binary": "nova-conductor", "version": describe().service_version}
        with self.connect("cell0") as connection:
            _replace(connection, "services", [conductor | {"report_count": 1, "deleted": 0}])
        spec = request_spec()
        stored = {"instance_uuid": spec.instance_uuid, "spec": jsonutils.dumps(primitive_of(spec))}
        with self.connect("api") as connection:
            _replace(connection, "request_specs", [stored | {"created_at": _now()}])

    def _start(self):
        super()._start()
        self.record_release()

    def _fill(self, database, rows):
        with self.connect(database) as connection:
            connection.exec_driver_sql("SET foreign_key_checks = 0")
            for table in _TABLES[database]:
                _replace(connection, table, rows.tables[database, table])

    def _shared_settings(self):
        settings = super()._shared_settings()
        settings["DEFAULT"]["service_down_time"] = 365 * 86400  # No compute sends heartbeats.
        return settings

    def _ids(self, table, wanted):
        for name in wanted:
            if name.startswith("CUSTOM_"):
                self.placement.call("PUT", f"/{table}/{name}")
        with self.connect("placement") as connection:
            return dict(connection.exec_driver_sql(f"SELECT name, id FROM {table}").all())

    def _cell_ids(self):
        with self.connect("api") as connection:
            return dict(connection.exec_driver_sql("SELECT name, id FROM cell_mappings").all())


def _now():
    return datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M:%S")


def _replace(connection, table, rows):
    connection.exec_driver_sql(f"DELETE FROM {table}")
    by_columns = collections.defaultdict(list)
    for row in rows:
        by_columns[tuple(row)].append(tuple(row.values()))
    for columns, values in by_columns.items():
        names, slots = ", ".join(f"`{name}`" for name in columns), ", ".join(["%s"] * len(columns))
        connection.exec_driver_sql(f"INSERT INTO {table} ({names}) VALUES ({slots})", values)
    # With the statistics of an empty table, MariaDB picks plans that would be unfair to Placement.
    if len(rows) > 100:
        connection.exec_driver_sql(f"ANALYZE TABLE {table}")


class _Rows:
    """Builds the rows that real computes and nova-api would have written."""

    def __init__(self, class_ids, trait_ids, cell_ids):
        self.tables = collections.defaultdict(list)
        self._class_ids, self._trait_ids, self._cell_ids = class_ids, trait_ids, cell_ids
        self._now = _now()
        self._roots = collections.defaultdict(list)
        self._projects = {}
        self._user = self._add("placement", "users", external_id=USER)

    def add_host(self, host):
        self._add("api", "host_mappings", host=host.name, cell_id=self._cell_ids[host.cell])
        service = {
            "uuid": uuid_of(f"service.{host.name}"),
            "host": host.name,
            "binary": "nova-compute",
            "topic": "compute",
            "version": describe().service_version,
            "report_count": 1,
            "last_seen_up": self._now,
            "disabled": False,
            "forced_down": False,
            "deleted": 0,
        } | host.service
        service_id = self._add(host.cell, "services", **service)
        traits = {*_DEFAULT_TRAITS, *host.traits, *(["COMPUTE_STATUS_DISABLED"] if service["disabled"] else [])}
        for node in host.nodes:
            instances = host.instances if node == host.nodes[0] else []
            columns = _compute_node(host, node, instances) | {"updated_at": self._now} | host.compute_node
            node_id = self._add(host.cell, "compute_nodes", service_id=service_id, **columns)
            root = self._add_provider(node, host.resources, traits)
            self._roots[host.name].append(root)
            suppliers = dict.fromkeys(host.resources, root)
            for suffix, resources in host.children.items():
                child = self._add_provider(f"{node}_{suffix}", resources, ["OWNER_NOVA"], parent=root)
                suppliers = dict.fromkeys(resources, child) | suppliers
            for instance in instances:
                self._add_instance(instance, host, node_id, suppliers)

    def add_aggregate(self, aggregate):
        in_nova = self._add("api", "aggregates", uuid=uuid_of(aggregate.name), name=aggregate.name)
        in_placement = self._add("placement", "placement_aggregates", uuid=uuid_of(aggregate.name))
        for key, value in aggregate.metadata.items():
            self._add("api", "aggregate_metadata", aggregate_id=in_nova, key=key, value=value)
        for host in aggregate.hosts:
            self._add("api", "aggregate_hosts", aggregate_id=in_nova, host=host)
            for root in self._roots[host]:
                self._link("resource_provider_aggregates", resource_provider_id=root, aggregate_id=in_placement)

    def _add_provider(self, name, resources, traits, parent=None):
        root = parent or len(self.tables["placement", "resource_providers"]) + 1
        tree = {"root_provider_id": root, "parent_provider_id": parent}
        provider = self._add("placement", "resource_providers", uuid=uuid_of(name), name=name, generation=1, **tree)
        for resource, fields in inventory_of(resources).items():
            self._link(
                "inventories", resource_provider_id=provider, resource_class_id=self._class_ids[resource], **fields
            )
        for trait in traits:
            self._link("resource_provider_traits", resource_provider_id=provider, trait_id=self._trait_ids[trait])
        return provider

    def _add_instance(self, instance, host, node_id, suppliers):
        owner = {"project_id": instance.project, "user_id": USER}
        place = {"host": host.name, "node": host.nodes[0], "compute_id": node_id}
        vcpus, memory_mb, root_gb = _usage([instance])
        size = {"vcpus": vcpus, "memory_mb": memory_mb, "root_gb": root_gb}
        running = {"vm_state": "active", "power_state": 1, "deleted": 0}
        self._add(host.cell, "instances", uuid=instance.uuid, **running, **owner, **place, **size)
        mapping = {"instance_uuid": instance.uuid, "cell_id": self._cell_ids[host.cell], "queued_for_delete": False}
        self._add("api", "instance_mappings", **mapping, **owner)
        if instance.project not in self._projects:
            self._projects[instance.project] = self._add("placement", "projects", external_id=instance.project)
        project = self._projects[instance.project]
        self._link("consumers", uuid=instance.uuid, project_id=project, user_id=self._user, generation=1)
        for resource, used in instance.resources.items():
            share = {"resource_provider_id": suppliers[resource], "resource_class_id": self._class_ids[resource]}
            self._link("allocations", consumer_id=instance.uuid, used=used, **share)

    def _add(self, database, table, **columns):
        """Add a row and return its id."""
        rows = self.tables[database, table]
        rows.append({"id": len(rows) + 1, "created_at": self._now, **columns})
        return len(rows)

    def _link(self, table, **columns):
        """Add a row to a Placement table whose ids nothing refers to."""
        self.tables["placement", table].append({"created_at": self._now, **columns})


def _usage(instances):
    return [sum(each.resources.get(name, 0) for each in instances) for name in ("VCPU", "MEMORY_MB", "DISK_GB")]


def _compute_node(host, node, instances):
    inventory = inventory_of({"VCPU": 0, "MEMORY_MB": 0, "DISK_GB": 0} | host.resources)
    cpu, ram, disk = inventory["VCPU"], inventory["MEMORY_MB"], inventory["DISK_GB"]
    cpu_used, ram_used, disk_used = (
        used + fields["reserved"] for used, fields in zip(_usage(instances), (cpu, ram, disk), strict=True)
    )
    return {
        "uuid": uuid_of(node),
        "host": host.name,
        "hypervisor_hostname": node,
        "hypervisor_type": "QEMU",
        "hypervisor_version": 9000000,
        "host_ip": "127.0.0.1",
        "vcpus": cpu["total"],
        "vcpus_used": cpu_used,
        "cpu_allocation_ratio": cpu["allocation_ratio"],
        "memory_mb": ram["total"],
        "memory_mb_used": ram_used,
        "free_ram_mb": ram["total"] - ram_used,
        "ram_allocation_ratio": ram["allocation_ratio"],
        "local_gb": disk["total"],
        "local_gb_used": disk_used,
        "free_disk_gb": disk["total"] - disk_used,
        "disk_available_least": disk["total"] - disk_used,
        "disk_allocation_ratio": disk["allocation_ratio"],
        "running_vms": len(instances),
        "current_workload": 0,
        "stats": json.dumps({"num_instances": str(len(instances)), "io_workload": "0", "failed_builds": "0"}),
        "cpu_info": '{"arch": "x86_64"}',
        "supported_instances": '[["x86_64", "kvm", "hvm"]]',
        "metrics": "[]",
        "mapped": 1,
        "deleted": 0,
    }
