"""Lists the tables and columns that shardsched uses in Nova's and Placement's databases.

A database is accepted if it has these columns, whatever its schema revision. So if an upgrade of Nova keeps the
columns, shardsched does not need to be upgraded too.
"""

from collections.abc import Mapping
from typing import Final, NamedTuple

import sqlalchemy as sa


class SourceSchema(NamedTuple):
    """The tables and columns that shardsched needs in one database. `name` describes the database in messages."""

    name: str
    revisions: tuple[str, ...]  # The alembic revisions of the releases that shardsched is tested with.
    columns: Mapping[str, str]  # The column names of each table, separated by spaces.

    def table(self, name: str) -> sa.TableClause:
        return sa.table(name, *map(sa.column, self.columns[name].split()))

    def describe_missing(self, connection: sa.Connection) -> str | None:
        """Say which tables and columns the database lacks, or return None if it has them all."""
        inspector = sa.inspect(connection)
        present_tables = self.columns.keys() & {*inspector.get_table_names(), *inspector.get_view_names()}
        if not present_tables:
            return f"is not {self.name}: it has no table {next(iter(self.columns))}"
        missing = [f"the table {table}" for table in self.columns if table not in present_tables]
        for table in sorted(present_tables):
            present_columns = {column["name"] for column in inspector.get_columns(table)}
            missing += [
                f"the column {table}.{name}" for name in self.columns[table].split() if name not in present_columns
            ]
        if not missing:
            return None
        return f"lacks {', '.join(missing)}; finish its upgrade, or use a version of shardsched that knows its release"


API: Final = SourceSchema(
    "Nova's API database",
    ("b30f573d3377", "cdeec0c85668"),
    {
        "cell_mappings": "id uuid name disabled database_connection",
        "host_mappings": "id host",
        "instance_mappings": "instance_uuid cell_id project_id",
        "build_requests": "instance_uuid",
        "aggregates": "id uuid name",
        "aggregate_hosts": "id aggregate_id host",
        "aggregate_metadata": "id aggregate_id key value",
        "instance_groups": "id uuid",
        "instance_group_policy": "id group_id policy rules",
        "instance_group_member": "id group_id instance_uuid",
        "request_specs": "id instance_uuid spec created_at",
        "flavors": "id flavorid name vcpus memory_mb root_gb ephemeral_gb swap",
        "flavor_extra_specs": "flavor_id key value",
    },
)

CELL: Final = SourceSchema(
    "a Nova cell's database",
    ("1acf2c98e646", "13863f4e1612", "d60bddf7a903", "2903cd72dc14", "ab450ba04102"),
    {
        "compute_nodes": (
            "id deleted mapped uuid host hypervisor_hostname hypervisor_type hypervisor_version host_ip "
            "vcpus vcpus_used memory_mb free_ram_mb local_gb local_gb_used free_disk_gb disk_available_least "
            "cpu_allocation_ratio ram_allocation_ratio disk_allocation_ratio "
            "cpu_info supported_instances numa_topology pci_stats metrics stats"
        ),
        "services": (
            "id deleted uuid host binary topic version disabled disabled_reason forced_down "
            "report_count last_seen_up created_at updated_at"
        ),
        "instances": (
            "id deleted uuid display_name host node project_id image_ref task_state hidden "
            "user_id vm_state power_state locked_by"
        ),
        "instance_actions": "id instance_uuid action request_id",
        "instance_extra": "instance_uuid flavor pci_requests",
        "instance_faults": "id instance_uuid created_at message",
        "instance_info_caches": "instance_uuid network_info",
        "migrations": (
            "id deleted uuid instance_uuid migration_type status source_compute source_node dest_compute created_at"
        ),
        "block_device_mapping": "deleted instance_uuid boot_index destination_type",
        "instance_system_metadata": "id deleted instance_uuid key value",
    },
)

PLACEMENT: Final = SourceSchema(
    "Placement's database",
    ("422ece571366", "a082b8bb98d0"),
    {
        "resource_providers": "id uuid generation root_provider_id parent_provider_id name",
        "consumers": "uuid consumer_type_id",
        "consumer_types": "id name",
        "allocations": "id resource_provider_id resource_class_id consumer_id used",
        "inventories": (
            "resource_provider_id resource_class_id total reserved allocation_ratio min_unit max_unit step_size"
        ),
        "resource_classes": "id name",
        "traits": "id name",
        "resource_provider_traits": "resource_provider_id trait_id",
        "placement_aggregates": "id uuid",
        "resource_provider_aggregates": "resource_provider_id aggregate_id",
    },
)
