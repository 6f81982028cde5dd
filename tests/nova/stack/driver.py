"""Nova's fake hypervisor, with the nodes and providers of the `Host` that is saved in the compute's state folder.

A test changes its behaviour through files: see `Cloud.hold_migrations`, `fail_migrations` and `set_hypervisor`.
"""

import json
import time
from pathlib import Path

import nova.conf
from nova.virt import fake

from stack.fleet import Host, inventory_of, uuid_of


def _cloud_file(name):
    return Path(nova.conf.CONF.state_path).parent / name


class Driver(fake.FakeDriver):
    def __init__(self, virtapi):
        self._described = Host(**json.loads(Path(nova.conf.CONF.state_path, "host.json").read_text()))
        self._inventory = inventory_of(self._described.resources)
        self.vcpus, self.memory_mb, self.local_gb = (
            self._inventory[name]["total"] for name in ("VCPU", "MEMORY_MB", "DISK_GB")
        )
        self._aborted = set()
        super().__init__(virtapi)

    def live_migration(self, context, instance, dest, post, recover, block_migration=False, migrate_data=None):
        self._aborted.discard(instance.uuid)
        self._wait_while_held(instance)
        if instance.uuid in self._aborted:
            recover(context, instance, dest, migrate_data, migration_status="cancelled")
        elif _cloud_file(f"fail.{instance.uuid}.{dest}").exists():
            recover(context, instance, dest, migrate_data)
        else:
            post(context, instance, dest, block_migration, migrate_data)

    def live_migration_abort(self, instance):
        self._aborted.add(instance.uuid)

    def migrate_disk_and_power_off(self, context, instance, *arguments, **options):
        self._wait_while_held(instance)

    def _wait_while_held(self, instance):
        while _cloud_file(f"hold.{instance.uuid}").exists() and instance.uuid not in self._aborted:
            time.sleep(0.05)

    def instance_exists(self, instance):
        # The fake driver never forgets a guest that has moved away, and would refuse to take it back in an evacuation.
        return False

    def get_available_nodes(self, refresh=False):
        return list(self._described.nodes)

    def get_nodenames_by_uuid(self, refresh=False):
        return {uuid_of(node): node for node in self._described.nodes}

    def get_available_resource(self, nodename):
        # The fake driver reports 0 for disk_available_least, which would disable DiskWeigher.
        resource = super().get_available_resource(nodename) | {"uuid": uuid_of(nodename), "disk_available_least": None}
        hypervisor = _cloud_file(f"hypervisor.{self._described.name}")
        return resource | (json.loads(hypervisor.read_text()) if hypervisor.exists() else {})

    def update_provider_tree(self, provider_tree, nodename, allocations=None):
        provider_tree.update_inventory(nodename, self._inventory)
        provider_tree.add_traits(nodename, *self._described.traits)
        for suffix, resources in self._described.children.items():
            child = f"{nodename}_{suffix}"
            if not provider_tree.exists(child):
                provider_tree.new_child(child, nodename, uuid=uuid_of(child))
            provider_tree.update_inventory(child, inventory_of(resources))
            provider_tree.add_traits(child, "OWNER_NOVA")
