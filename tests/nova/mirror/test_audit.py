"""Audits Placement against rows in Nova's databases. `tests/nova/test_audit.py` does so on a running cloud."""

import json
import shlex
import subprocess

import pytest
from nova import objects

from harness.servers import free_port
from shardsched.adapters.nova.audit import allocations
from shardsched.cli.main import main
from stack.deployment import environment, module_command
from stack.fleet import PROJECT, USER, Host, Instance, uuid_of
from stack.mirrored import cell2_at, new_uuid

SIZE = {"VCPU": 2, "MEMORY_MB": 512, "DISK_GB": 10}
ROOM = {"VCPU": 64, "PCPU": 8, "MEMORY_MB": 65536, "DISK_GB": 2000, "CUSTOM_LICENCE": 4}
OTHER_TABLES = {"cell1": ("instance_extra", "migrations", "block_device_mapping"), "api": ("build_requests",)}


class AuditedCloud:
    def __init__(self, mirror, capsys):
        self.mirror, self._capsys = mirror, capsys

    def server(self, name, held, *, extra_specs=None, host="a", **columns):
        """Add a server to cell1 with the flavor of SIZE, and give it the allocations in `held`."""
        uuid = uuid_of(name)
        row = {"uuid": uuid, "display_name": name, "host": host, "node": host, "vm_state": "active", "deleted": 0}
        self.insert("instances", **row | {"project_id": PROJECT, "user_id": USER} | columns)
        flavor = objects.Flavor(name="m1", vcpus=2, memory_mb=512, root_gb=10, extra_specs=extra_specs or {})
        self.insert("instance_extra", instance_uuid=uuid, flavor=json.dumps({"cur": flavor.obj_to_primitive()}))
        if held:
            self.mirror.allocate(uuid, held)
        return uuid

    def migration(self, server, status, held=None, kind="live-migration"):
        uuid = new_uuid()
        source = {"source_compute": "b", "source_node": "b"}
        self.insert(
            "migrations", uuid=uuid, instance_uuid=server, status=status, migration_type=kind, deleted=0, **source
        )
        if held:
            self.mirror.allocate(uuid, held)
        return uuid

    def consumer(self, held):
        self.mirror.allocate(uuid := new_uuid(), held)
        # Nova itself gives its consumers no type.
        self.mirror.sql("placement", "UPDATE consumers SET consumer_type_id = NULL WHERE uuid = :uuid", uuid=uuid)
        return uuid

    def insert(self, table, database="cell1", **row):
        self.mirror.sql(database, f"INSERT INTO {table} ({', '.join(row)}) VALUES (:{', :'.join(row)})", **row)

    def audit(self, status, output_format="json"):
        self._capsys.readouterr()
        assert main([*(f"--config-file={file}" for file in self.mirror.files), "audit", "-f", output_format]) == status
        printed = self._capsys.readouterr().out
        return json.loads(printed) if output_format == "json" else printed


@pytest.fixture
def cloud(quick_mirror_of, capsys, monkeypatch):
    monkeypatch.setattr(allocations, "_RECHECK_SECONDS", 0)
    hosts = [
        Host("a", resources=ROOM, children={"fpga": {"FPGA": 4}, "gpu0": {"VGPU": 2}, "gpu1": {"VGPU": 2}}),
        Host("b", resources=ROOM),
        Host("c", "cell2", resources=ROOM, instances=[Instance(uuid_of("on-c"), SIZE)]),
    ]
    mirror = quick_mirror_of(hosts)
    yield AuditedCloud(mirror, capsys)
    for database, tables in OTHER_TABLES.items():
        for table in tables:
            mirror.sql(database, f"DELETE FROM {table}")


def test_each_leak_is_found_and_its_command_mends_it(cloud, tmp_path):
    fleet, on_a = cloud.mirror.fleet, {"a": SIZE}
    fpga, evacuated = {"resources:FPGA": "1"}, cloud.server("evacuated", {"a": SIZE | {"VCPU": 1}, "b": SIZE})
    cloud.migration(evacuated, "done", kind="evacuation")
    cleaned = cloud.server("cleaned", {"a": SIZE, "b": SIZE})
    cloud.migration(cleaned, "completed", kind="evacuation")
    cloud.migration(cleaned, "accepted")
    expected = {
        cloud.consumer({"a": {"DISK_GB": 700}}): ("leaked_allocation", {}),
        cloud.server("deleted", on_a, deleted=1): ("leaked_allocation", {}),
        cloud.server("shelved", on_a, host=None, vm_state="shelved_offloaded"): ("leaked_allocation", {}),
        cloud.migration(cloud.server("moved", on_a), "error", {"b": SIZE}): ("leaked_allocation", {}),
        cloud.server("card", {}, extra_specs=fpga): ("missing_allocation", on_a | {"a_fpga": {"FPGA": 1}}),
        cloud.server("$(it's) elsewhere", {"b": SIZE}): ("wrong_host", on_a),
        cleaned: ("wrong_host", on_a),
        evacuated: ("wrong_size", {"a": SIZE, "b": SIZE}),
    }
    findings = cloud.audit(1)["findings"]
    assert {it["subject"]: it["check"] for it in findings} == {uuid: check for uuid, (check, _) in expected.items()}
    assert {it["name"] for it in findings} >= {"moved", "$(it's) elsewhere", None}
    table = cloud.audit(1, "table")
    assert "holds 700 DISK_GB on a, but Nova has no such server or migration" in table
    assert "holds 1 VCPU on a, but its flavor 'm1' needs 2 VCPU" in table

    (tmp_path / "images.json").write_text("{}")
    variables = environment(PLACEMENT_URL=fleet.placement.url, IMAGES=str(tmp_path / "images.json"))
    for [command] in (finding["commands"] for finding in findings):
        assert command in table
        subprocess.run(module_command("stack.openstack_command", *shlex.split(command)[1:]), env=variables, check=True)
    assert {uuid: fleet.placement.allocations(uuid) for uuid in expected} == {k: v for k, (_, v) in expected.items()}
    assert cloud.audit(0)["findings"] == []


def test_the_audit_does_not_guess_what_only_nova_or_the_operator_knows(cloud):
    plain, gpu = cloud.server("plain", {}), cloud.server("gpu", {}, extra_specs={"resources:VGPU": "1"})
    stuck = cloud.migration(cloud.server("stuck", {"a": SIZE}), "running", {"b": SIZE})
    found = {finding["subject"]: finding for finding in cloud.audit(1)["findings"]}
    assert found[plain]["commands"] == [f"nova-manage placement heal_allocations --instance {plain}"]
    assert "--allocation=rp=PROVIDER_OF_VGPU,VGPU=1" in found[gpu]["commands"][0]
    assert (found[stuck]["level"], found[stuck]["commands"]) == ("notice", [])


def test_what_only_looks_like_a_leak_is_not_reported(cloud):
    mirror, dedicated = cloud.mirror, {"hw:cpu_policy": "dedicated"}
    cloud.server("building", {"a": SIZE}, host=None, vm_state="building")
    cloud.server("unshelving", {"a": SIZE}, host=None, vm_state="shelved_offloaded", task_state="spawning")
    cloud.migration(cloud.server("resized", {"a": SIZE | {"VCPU": 4}}, vm_state="resized"), "finished", {"b": SIZE})
    cloud.insert("build_requests", "api", instance_uuid=cloud.consumer({"a": SIZE}), project_id=PROJECT)
    cloud.migration(cloud.server("evacuated", {"a": SIZE, "b": SIZE}), "done", kind="evacuation")
    cloud.server("pinned", {"a": {"PCPU": 2, "MEMORY_MB": 512, "DISK_GB": 10}}, extra_specs=dedicated)
    cloud.server("pinned on VCPU", {"a": SIZE}, extra_specs=dedicated)
    cloud.server("with a device", {"a": SIZE, "a_fpga": {"FPGA": 1}})
    on_volume = cloud.server("on a volume", {"a": {"VCPU": 2, "MEMORY_MB": 512}})
    cloud.insert("block_device_mapping", instance_uuid=on_volume, boot_index=0, destination_type="volume", deleted=0)
    cloud.consumer({"a": {"CUSTOM_LICENCE": 1}, "a_fpga": {"FPGA": 1}})
    reservation = {"allocations": {uuid_of("a"): {"resources": SIZE}}, "consumer_generation": None}
    owner = {"consumer_type": "RESERVATION", "project_id": PROJECT, "user_id": USER}
    mirror.fleet.placement.call("PUT", f"/allocations/{new_uuid()}", reservation | owner)
    mirror.run_pass()
    report = cloud.audit(0)
    assert (report["findings"], report["servers"], report["in_flight"]) == ([], 6, 3)

    # The server is moving from the unreadable cell to a host in another, and a migration holds its source.
    mirror.allocate(uuid_of("on-c"), {"a": SIZE})
    cloud.consumer({"c": SIZE})
    with cell2_at(mirror, f"mysql+pymysql://nobody@127.0.0.1:{free_port()}/cell2"):
        assert [(it["level"], it["check"]) for it in cloud.audit(0)["findings"]] == [("notice", "cell")]


def test_a_leak_is_found_on_the_provider_of_an_archived_compute_node(cloud):
    mirror, ghost = cloud.mirror, cloud.consumer({"b": SIZE})
    # Another service's provider has CPUs too, but not the trait COMPUTE_NODE.
    placement, provider = mirror.fleet.placement, uuid_of("containers")
    placement.call("POST", "/resource_providers", {"uuid": provider, "name": "containers"})
    inventory = {"resource_provider_generation": 0, "inventories": {"VCPU": {"total": 8}}}
    placement.call("PUT", f"/resource_providers/{provider}/inventories", inventory)
    cloud.consumer({"containers": {"VCPU": 1}})
    mirror.sql("cell1", "DELETE FROM compute_nodes WHERE host = 'b'")
    assert [(it["check"], it["subject"]) for it in cloud.audit(1)["findings"]] == [("leaked_allocation", ghost)]

    # If Nova knows none of Placement's providers, the two databases are not of the same cloud.
    for cell in ("cell1", "cell2"):
        mirror.sql(cell, "DELETE FROM compute_nodes")
    assert cloud.audit(0)["faults"] == 0


def test_a_difference_that_ends_before_the_second_comparison_is_not_reported(cloud, monkeypatch):
    deleted = cloud.server("deleted", {"a": SIZE}, deleted=1)
    compare = allocations._compare

    def compare_and_finish_the_deletion(*sources):
        result = compare(*sources)
        cloud.mirror.allocate(deleted, {})
        return result

    monkeypatch.setattr(allocations, "_compare", compare_and_finish_the_deletion)
    assert cloud.audit(0)["findings"] == []
