"""Tests which changes a mirror pass detects, and what it leaves unchanged."""

import contextlib
import logging
import socket
import time

import pytest
import sqlalchemy as sa

from shardsched.adapters.nova.databases.nova_databases import NovaDatabases
from shardsched.adapters.nova.databases.servers import matching
from shardsched.adapters.nova.mirror import service_check, sync
from shardsched.adapters.nova.mirror.readers import cell_monitor
from shardsched.api import InvalidInput
from shardsched.api.validation.inventory import parse_inventory
from shardsched.cli.main import main
from shardsched.conf.rules import resolve
from shardsched.db import schema
from stack.fleet import Aggregate, Host, Instance, uuid_of
from stack.mirrored import cell2_at, new_uuid, on_every_database, small, two_cells

PASSWORD = "pw-that-must-stay-secret"


def contents(mirror):
    tables = set(schema.metadata.tables) - {"mirror", "workers"}
    return {name: sorted(map(repr, mirror.in_ledger(f"SELECT * FROM {name}"))) for name in tables}


@on_every_database
def test_a_pass_mirrors_the_hosts_of_every_cell_with_their_nodes_and_usage(mirror_of):
    ironic = Host("ironic", nodes=("n1", "n2"), resources={"CUSTOM_GOLD": 1}, traits=("CUSTOM_RAID",))
    ironic.instances = [Instance(new_uuid(), {"CUSTOM_GOLD": 1})]
    gpu = Host("gpu", resources=small(), children={"card": {"VGPU": 2}})
    gpu.instances = [Instance(new_uuid(), {"VCPU": 1, "VGPU": 1})]
    mirror = mirror_of([*two_cells(), ironic, gpu], [Aggregate("metal", ["ironic", "gone"], {"shard": "metal"})])
    assert mirror.used() == {"a": 1, "b": 2, "gpu": 1}
    assert mirror.nodes()["b"].cell == uuid_of("cell2")
    assert {name: node.attributes["member_of"] for name, node in mirror.nodes("metal").items()} == {
        "n1": [uuid_of("metal")],
        "n2": [uuid_of("metal")],
    }
    row = mirror.hosts()["ironic"]
    assert (row.shard, row.capacity, row.used, row.instances) == ("metal", {"CUSTOM_GOLD": 2}, {"CUSTOM_GOLD": 1}, 1)
    dump = mirror.ledger.dump()
    assert [host.name for host in dump.hosts] == ["a", "b", "gpu", "ironic"]
    gold = dump.hosts[-1].resources["CUSTOM_GOLD"]
    assert (gold.capacity, gold.max_amount, dump.aggregates[0].hosts) == (2, 1, ("ironic",))
    overview = mirror.cloud.overview()
    assert (overview.non_root_classes, overview.aggregates) == ({"VGPU"}, ((uuid_of("metal"), {"shard": "metal"}),))
    assert overview.oldest_compute_version > 60
    assert sorted(node.name for node in mirror.cloud.nodes_named("IRONIC", None)) == ["n1", "n2"]


@on_every_database
def test_a_pass_of_many_batches_writes_every_node_and_claim(mirror_of, monkeypatch):
    monkeypatch.setattr(sync, "_NODE_BATCH", 2)
    monkeypatch.setattr(sync, "_INSTANCE_BATCH", 2)
    hosts = [Host(f"h{n}", instances=[Instance(new_uuid(), {"VCPU": 1}) for _ in range(n)]) for n in range(1, 6)]
    mirror = mirror_of(hosts, filled=False)
    mirror.allocate(new_uuid(), {"h1": {"VCPU": 10}, "h5": {"VCPU": 10}})
    mirror.run_pass()
    assert mirror.used() == {"h1": 11, "h2": 2, "h3": 3, "h4": 4, "h5": 15}


def test_a_release_is_noticed_though_it_raises_no_generation(mirror_of):
    mirror = mirror_of(two_cells())
    provider = f"/resource_providers/{uuid_of('b')}"
    before = mirror.fleet.placement.get(provider)["generation"]
    mirror.fleet.placement.release(uuid_of("on-b"))
    assert mirror.fleet.placement.get(provider)["generation"] == before
    mirror.run_pass()
    assert mirror.used() == {"a": 1}


def test_heartbeats_write_nothing_and_their_absence_disables(mirror_of):
    mirror = mirror_of(two_cells(), settings={"DEFAULT": {"service_down_time": 600}})
    before = contents(mirror)
    beat = "UPDATE services SET report_count = report_count + 1, last_seen_up = UTC_TIMESTAMP() - INTERVAL :ago SECOND"
    mirror.sql("cell1", beat, ago=30)
    mirror.sql("cell1", "UPDATE compute_nodes SET updated_at = UTC_TIMESTAMP() + INTERVAL 1 MINUTE")
    mirror.run_pass()
    assert contents(mirror) == before
    for ago, enabled in ((700, False), (0, True), (-700, False)):
        mirror.sql("cell1", beat, ago=ago)
        mirror.run_pass()
        assert mirror.hosts()["a"].enabled is enabled


def test_a_boot_changes_gauges_and_not_the_nodes_version(mirror_of):
    mirror = mirror_of(two_cells())
    before = mirror.nodes()
    mirror.allocate(new_uuid(), {"a": {"VCPU": 1}})
    mirror.sql("cell1", """UPDATE compute_nodes SET free_ram_mb = 7, stats = '{"io_workload": "3"}'""")
    mirror.run_pass()
    assert (mirror.gauges("a")["free_ram_mb"], mirror.gauges("a")["num_io_ops"]) == (7, 3)
    assert mirror.nodes() == before


@on_every_database
def test_a_pass_follows_inventories_traits_aggregates_and_nodes(mirror_of):
    mirror = mirror_of([*two_cells(), Host("c", resources=small())])
    placement, provider = mirror.fleet.placement, f"/resource_providers/{uuid_of('b')}"
    generation = lambda: {"resource_provider_generation": placement.get(provider)["generation"]}  # noqa: E731
    placement.call("PUT", f"{provider}/inventories/VCPU", {"total": 1} | generation())
    placement.call("PUT", f"{provider}/traits", {"traits": ["HW_CPU_X86_AVX"]} | generation())
    placement.call("PUT", f"{provider}/aggregates", {"aggregates": [uuid_of("x")]} | generation())
    mirror.run_pass()
    node = mirror.nodes()["b"]
    assert (node.resources["VCPU"].capacity, node.traits) == (1, {"HW_CPU_X86_AVX"})
    assert node.attributes["member_of"] == [uuid_of("x")]
    placement.call("PUT", f"{provider}/aggregates", {"aggregates": []} | generation())
    # As when Ironic hands a node to another compute service.
    mirror.sql("cell1", "UPDATE compute_nodes SET host = 'c' WHERE host = 'a'")
    mirror.run_pass()
    assert (mirror.used(), mirror.nodes()["b"].attributes["member_of"]) == ({"b": 2, "c": 1}, [])
    mirror.sql("cell2", "UPDATE services SET deleted = id")
    mirror.run_pass()
    assert (list(mirror.hosts()), mirror.states(uuid_of("on-b"))) == (["c"], [])


def test_a_node_name_in_two_cells_is_reported_and_stops_nothing(quick_mirror_of):
    mirror = quick_mirror_of(two_cells())
    mirror.sql("cell2", "UPDATE services SET host = 'a'")
    mirror.sql("cell2", "UPDATE compute_nodes SET host = 'a', hypervisor_hostname = 'a'")
    [warning] = mirror.run_pass().warnings
    assert uuid_of("b") in warning
    mirror.sql("cell1", "UPDATE compute_nodes SET deleted = id")
    assert (mirror.run_pass().warnings, mirror.used()) == ((), {"a": 2})


def test_a_bad_property_is_reported_and_the_last_good_one_stays(mirror_of):
    metadata = {"shard": "ssd", "conf:ram_weight_multiplier": "-2"}
    mirror = mirror_of(two_cells(), [Aggregate("fast", ["a"], metadata)])
    change = "UPDATE aggregate_metadata SET value = :value WHERE `key` = :key"

    def multiplier(shard):
        return resolve(mirror.settings.rules, shard, mirror.ledger.shard_aggregates()).rules.options[
            "ram_weight_multiplier"
        ]

    mirror.sql("api", change, key="shard", value="Not A Name")
    mirror.sql("api", change, key="conf:ram_weight_multiplier", value="much")
    mirror.sql("api", "UPDATE aggregates SET name = 'renamed'")
    for _ in ("the sync that saw the good values", "one that did not"):
        about_shard, about_option = mirror.run_pass().warnings
        assert "'Not A Name'" in about_shard
        assert "'-2' stays" in about_option
        assert (mirror.hosts()["a"].shard, multiplier("ssd")) == ("ssd", -2)
        mirror.sync.step_down()
        mirror.sync = mirror.new_sync()
    mirror.sql("api", change, key="shard", value="nvme")
    mirror.sql("api", change, key="conf:ram_weight_multiplier", value="3")
    assert (mirror.run_pass().warnings, mirror.hosts()["a"].shard, multiplier("nvme")) == ((), "nvme", 3)
    for table in ("aggregate_metadata", "aggregate_hosts", "aggregates"):
        mirror.sql("api", f"DELETE FROM {table}")
    mirror.run_pass()
    assert (mirror.hosts()["a"].shard, mirror.ledger.shard_names()) == ("default", {"default"})


def test_images_are_counted_when_a_weigher_wants_them(quick_mirror_of):
    mirror = quick_mirror_of(two_cells(), settings={"filter_scheduler": {"image_props_weight_multiplier": 1}})
    add = "INSERT INTO instance_system_metadata (instance_uuid, `key`, value, deleted) VALUES (:i, :k, 'linux', 0)"
    mirror.sql("cell1", add, i=uuid_of("on-a"), k="image_os_type")
    mirror.run_pass()
    assert mirror.gauges("a")["image:os_type=linux"] == 1
    mirror.sql("cell1", "DELETE FROM instance_system_metadata")
    mirror.run_pass()
    assert "image:os_type=linux" not in mirror.gauges("a")


def test_the_images_in_use_follow_a_rebuild(quick_mirror_of):
    mirror = quick_mirror_of(two_cells(), settings={"filter_scheduler": {"weight_classes": "StartupTimeWeigher"}})
    for image in ("first", "second"):
        mirror.sql("cell1", "UPDATE instances SET image_ref = :image", image=image)
        mirror.run_pass()
        assert [name for name in mirror.gauges("a") if name.startswith("image in use")] == [f"image in use:{image}"]


def test_the_cell_is_asked_directly_about_a_host_that_the_mirror_considers_usable(quick_mirror_of):
    mirror = quick_mirror_of([*two_cells(), Host("c"), Host("d")])
    mirror.sql("cell1", "UPDATE services SET disabled = 1 WHERE host = 'a'")
    mirror.sql("cell1", "UPDATE services SET deleted = id WHERE host = 'c'")
    mirror.sql("cell2", "UPDATE services SET forced_down = 1")
    with contextlib.closing(service_check.ServiceChecker(mirror.settings.nova)) as checker:
        found = checker.find_unavailable(mirror.ledger.holds.nodes(hosts=list("abcd")))
    assert found == {
        "a": service_check.UnavailableReason.DISABLED,
        "b": service_check.UnavailableReason.FORCED_DOWN,
        "c": service_check.UnavailableReason.DELETED,
    }
    mirror.run_pass()
    assert {name: row.enabled for name, row in mirror.hosts().items()} == {"a": False, "b": False, "d": True}


def test_a_dead_cell_affects_only_its_own_hosts_and_hides_its_password(mirror_of, caplog):
    caplog.set_level(logging.DEBUG)
    mirror = mirror_of(two_cells())
    group = mirror.group("anti-affinity", uuid_of("on-b"))
    mirror.run_pass()
    wrong = sa.make_url(mirror.fleet.databases["cell2"]).set(username="nobody", password=PASSWORD)
    with cell2_at(mirror, wrong.render_as_string(hide_password=False)):
        mirror.delete(uuid_of("on-a"))
        for _ in ("the sync that knew the cell", "one that never did"):
            assert "'cell2'" in mirror.run_pass().dead_cells[uuid_of("cell2")]
            assert (mirror.used(), mirror.members(group), mirror.hosts()["b"].enabled) == ({"b": 2}, {"b": 1}, True)
            mirror.sync.step_down()
            mirror.sync = mirror.new_sync()
        mirror.run_pass()
        assert mirror.cloud.overview().dead_cells == (uuid_of("cell2"),)
        assert mirror.ledger.mirror.status().cells == {uuid_of(name): name for name in ("cell1", "cell2")}
        assert mirror.schedule(mirror.request(new_uuid(), host="b")).funnel[-1].step == "cell database"
        assert mirror.hold(mirror.request(new_uuid())) == "a"
        with contextlib.closing(service_check.ServiceChecker(mirror.settings.nova)) as checker:
            assert checker.find_unavailable(mirror.ledger.holds.nodes(hosts=["a", "b"])) == {
                "b": service_check.UnavailableReason.CELL_DEAD
            }
        assert PASSWORD not in caplog.text + repr(contents(mirror)) + repr(mirror.in_ledger("SELECT * FROM mirror"))
        mirror.delete(uuid_of("on-b"), "cell2")
        mirror.run_pass()
    assert (mirror.run_pass().dead_cells, mirror.used(), mirror.members(group)) == ({}, {"a": 1}, {})


def test_a_cell_that_hangs_is_dead_until_it_answers(quick_mirror_of, monkeypatch):
    mirror = quick_mirror_of(two_cells())
    monkeypatch.setattr(cell_monitor, "CELL_TIMEOUT_SECONDS", 1.5)
    with mirror.fleet.connect("cell2") as blocker:
        blocker.exec_driver_sql("LOCK TABLES compute_nodes WRITE")
        mirror.delete(uuid_of("on-a"))
        for _ in range(2):
            assert "has not answered" in mirror.run_pass().dead_cells[uuid_of("cell2")]
        assert mirror.used() == {"b": 2}
        blocker.exec_driver_sql("UNLOCK TABLES")
    deadline = time.monotonic() + 30
    while mirror.run_pass().dead_cells:
        assert time.monotonic() < deadline


def test_a_cell_that_is_silent_from_the_start_does_not_hold_up_the_first_pass(quick_mirror_of, monkeypatch):
    mirror = quick_mirror_of(two_cells(), filled=False)
    monkeypatch.setattr(cell_monitor, "CELL_TIMEOUT_SECONDS", 1.5)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        with cell2_at(mirror, f"mysql+pymysql://nova:{PASSWORD}@127.0.0.1:{port}/cell2"):
            assert (list(mirror.run_pass().dead_cells), mirror.used()) == ([uuid_of("cell2")], {"a": 1})


def test_a_cells_url_may_be_a_template_and_a_bad_one_is_not_quoted(quick_mirror_of):
    mirror = quick_mirror_of(two_cells(), filled=False)
    name = sa.make_url(mirror.fleet.databases["cell2"]).database
    with cell2_at(mirror, "{scheme}://{username}@{hostname}:{port}/" + name):
        assert (mirror.run_pass().dead_cells, mirror.used()) == ({}, {"a": 1, "b": 2})
    for url in (f"{{nothing}}://nova:{PASSWORD}@127.0.0.1/x", f"nova:{PASSWORD}", f"oracle://n:{PASSWORD}@127.0.0.1/x"):
        with cell2_at(mirror, url):
            [why] = mirror.run_pass().dead_cells.values()
            assert PASSWORD not in why


def test_changes_that_would_bypass_nova_are_refused_by_name(quick_mirror_of, tmp_path, capsys):
    mirror = quick_mirror_of(two_cells())
    before = contents(mirror)
    options = [part for file in mirror.files for part in ("--config-file", file)]
    (sent := tmp_path / "request.json").write_text('{"instances": ["x"], "resources": {"VCPU": 1}, "host": "a"}')
    (fleet := tmp_path / "fleet.json").write_text('{"hosts": [{"name": "z", "resources": {"VCPU": 1}}]}')
    for *command, argument in (
        *(("host", verb, "a") for verb in ("enable", "disable", "remove")),
        ("inventory", "load", fleet),
        ("schedule", sent),
        ("adopt", sent),
        ("submit", sent),
        ("cancel", "x"),
        ("outcome", "x"),
        ("release", uuid_of("on-a")),
    ):
        assert main([*options, *command, str(argument)]) == 2, command
        said = " ".join("".join(capsys.readouterr()).split())
        assert " ".join(command) in said
        assert "is refused in Nova mode" in said
    assert contents(mirror) == before
    for command in (["host", "list"], ["inventory", "dump"], ["allocations"], ["status"], ["audit"]):
        assert main([*options, *command]) == 0, command


def test_the_sync_refuses_a_ledger_that_has_a_native_fleet(quick_mirror_of):
    mirror = quick_mirror_of(two_cells(), filled=False)
    mirror.ledger.nova_mode = False
    mirror.ledger.apply_inventory_report(parse_inventory({"hosts": [{"name": "ours", "resources": {"VCPU": 1}}]}))
    with pytest.raises(InvalidInput, match="hosts that are not Nova's"):
        mirror.run_pass()
    assert list(mirror.hosts()) == ["ours"]


def test_a_server_in_a_cross_cell_resize_is_listed_once(quick_mirror_of):
    mirror = quick_mirror_of(two_cells())
    mirror.run(uuid_of("on-a"), "b", cell="cell2")
    mirror.sql("cell2", "UPDATE instances SET hidden = 1 WHERE uuid = :uuid", uuid=uuid_of("on-a"))
    with contextlib.closing(NovaDatabases(mirror.settings.nova)) as databases:
        servers, errors = matching(databases, uuid_of("on-a"))
    assert ([server.host for server in servers], errors) == (["a"], [])
