"""Takes servers through their whole life cycle, and checks Placement's allocations after each step."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from stack.clients import TOKEN, eventually
from stack.fleet import PROJECT, uuid_of
from stack.releases import OF_COMPUTES, UNDER_TEST
from stack.schedulers import consumers, stock_scheduler
from stack.shardsched_service import Shardsched, trial_router

SMALL = {"VCPU": 1, "MEMORY_MB": 512, "DISK_GB": 1}
LARGE = {"VCPU": 2, "MEMORY_MB": 1024, "DISK_GB": 2}
SSD_HOSTS = {"ssd1", "ssd2"}
DEFAULT_HOSTS = {"hdd1", "hdd2", "rack1"}
SETTINGS = {
    # This name differs from nova-scheduler's, so that the row in `services` can only be shardsched's.
    "DEFAULT": {"host": "ours", "debug": True},
    "scheduler": {"discover_hosts_in_cells_interval": 1},
    "router": {"routes": "gpu, ssd", "timeout": 300},
    "route:gpu": {"resources": "VGPU", "shard": "gpu"},
    "route:ssd": {"traits": "STORAGE_DISK_SSD", "shard": "ssd"},
}


class ExpectedAllocations:
    """Tracks the allocations that the whole cloud should have, so that a stray one fails the step that made it."""

    def __init__(self, cloud):
        self.cloud = cloud
        self.nova = cloud.compute
        self.expected = {}
        on_ssd = {"trait:STORAGE_DISK_SSD": "required"}
        self.small = self.nova.new_flavor()
        self.ssd_small = self.nova.new_flavor(extra_specs=on_ssd)
        self.ssd_large = self.nova.new_flavor(vcpus=2, ram=1024, disk=2, extra_specs=on_ssd)
        self.gpu = self.nova.new_flavor(extra_specs={"resources:VGPU": "1"})

    def check(self, changes):
        self.expected = {consumer: held for consumer, held in (self.expected | changes).items() if held}
        # A compute deletes an allocation just after it has reported the server's new state.
        eventually(self.cloud.placement.all_allocations, lambda found: found == self.expected)

    def check_active(self, *servers, size=SMALL, also=None):
        assert [(server.status, server.fault) for server in servers] == [("ACTIVE", None)] * len(servers)
        self.check({server.id: {server.node: size} for server in servers} | (also or {}))

    def check_refused(self, *servers):
        for server in servers:
            assert server.status == "ERROR"
            assert eventually(lambda server=server: self.nova.show(server.id).fault).startswith("No valid host")
        self.check({})

    def check_moving(self, before, after, old_size, new_size):
        """Until a move is confirmed, its migration holds the source. Returns that consumer."""
        assert after.status == "VERIFY_RESIZE"
        assert after.host != before.host
        migration = self.nova.migrations(after)[-1]["uuid"]
        self.check({migration: {before.node: old_size}, after.id: {after.node: new_size}})
        return migration

    def delete(self, *servers):
        self.nova.delete(*servers)
        self.check({server.id: None for server in servers})


@pytest.fixture
def expected(cloud):
    return ExpectedAllocations(cloud)


def boot_with_a_tpm(expected):
    """Return the host of a server with a virtual TPM, or None. Its traits differ from release to release."""
    server = expected.nova.boot(expected.nova.new_flavor(extra_specs={"hw:tpm_version": "2.0"}))
    expected.delete(server)
    return server.host


def make_shards(nova):
    stacking = {"shard": "ssd", "conf:weight_classes": "RAMWeigher", "conf:ram_weight_multiplier": "-1.0"}
    nova.new_aggregate("ssd", SSD_HOSTS, stacking)
    nova.new_aggregate("gpu", ["gpu1"], {"shard": "gpu"})


def check_before_the_switch(expected, ours, old_timer, stray):
    """nova-scheduler is still active. `stray` is a plain server that it put on a host that is now in the SSD shard."""
    nova, cloud = expected.nova, expected.cloud
    lone = nova.boot(expected.gpu, name="lone")
    expected.check_active(lone, also={lone.id: {"gpu1": SMALL, "gpu1_card0": {"VGPU": 1}}})
    listening = consumers(cloud.transport_url, "scheduler")
    assert ours.run("config", "check").returncode == 0
    found = {(row["instance"], row["problem"]): row for row in ours.rows("nova", "check", status=1)}
    assert found.keys() == {(stray.id, "routes_away"), (lone.id, "cannot_evacuate")}
    assert found[stray.id, "routes_away"]["detail"] == "it is in the shard ssd, and its route leads to default"
    assert ours.run("nova", "check").stdout.startswith(f"Checked against the behavior of Nova {UNDER_TEST} (")

    [moving] = ours.rows("explain", "--instance", old_timer.id)
    assert (moving["shard"], [best["host"] for best in moving["best"]]) == ("ssd", [*SSD_HOSTS - {old_timer.host}])
    [booting] = ours.rows("explain", "--flavor", expected.gpu, "--project", PROJECT)
    assert (booting["route"], booting["best"][0]["host"]) == ("gpu", "gpu1")

    plan_on_the_mirror(expected, ours, old_timer, stray)
    assert consumers(cloud.transport_url, "scheduler") == listening
    assert "ours" not in nova.services("nova-scheduler")
    expected.delete(lone)


def plan_on_the_mirror(expected, ours, old_timer, stray):
    # The card has four vGPUs, and one server has taken one.
    [counted] = ours.rows("capacity", "--flavor", expected.gpu, "--project", PROJECT)
    assert (counted["fits"], counted["by_shard"]) == (3, {"gpu": 3})
    moves = {row["instance"]: row["to"] for row in ours.rows("rebalance", "--no-pack", "--drain", "ssd1")}
    assert (moves[old_timer.id], moves[stray.id] in {"hdd1", "hdd2"}) == ("ssd2", True)
    [plan] = ours.rows("plan", "--flavor", expected.ssd_large, "--count", "200", "--empty", "0")
    assert ({each["shard"] for each in plan["add"]}, plan["unplaced"]) == ({"ssd"}, [])
    trace = expected.cloud.folder / "trace.json"
    trace.write_text('{"instances": ["a"], "resources": {"VCPU": 1}}')
    assert ours.rows("simulate", str(trace))[0]["placed"] == 1
    expected.check({})


def a_trial_stays_off_the_queue(cloud):
    # With another exchange, the router would still share the queue.
    done = trial_router(cloud, cloud.folder, control_exchange="trial")
    assert done.returncode == 2, done.stdout + done.stderr
    assert done.stderr.startswith("error: a nova-scheduler")


def side_jobs(cloud):
    eventually(lambda: cloud.compute.services("nova-scheduler").get("ours", {}).get("state") == "up")

    def cell_of_gpu1():
        query = "SELECT name FROM host_mappings JOIN cell_mappings AS c ON c.id = cell_id WHERE host = 'gpu1'"
        with cloud.connect("api") as api:
            return api.exec_driver_sql(query).scalar()

    cloud.manage("cell_v2", "delete_host", "--cell_uuid", uuid_of("cell2"), "--host", "gpu1")
    assert eventually(cell_of_gpu1) == "cell2"


def cut_over_under_load(expected, old, new):
    """Swap schedulers while boots keep coming, with at least one boot wholly on either side of the swap."""
    booted, done = [], Event()

    def keep_booting():
        while not done.wait(0.2) and len(booted) < 100:
            booted.append(expected.nova.boot(expected.small))

    with ThreadPoolExecutor() as pool:
        load = pool.submit(keep_booting)
        try:
            eventually(lambda: booted or load.done())
            new.start()
            old.stop()
            so_far = len(booted)
            eventually(lambda: len(booted) >= so_far + 2 or load.done())
        finally:
            done.set()
        load.result()
    expected.check_active(*booted)
    expected.delete(*booted)


def boots(expected):
    nova = expected.nova
    # The default shard spreads, and the SSD shard stacks.
    spread = nova.boot_many(expected.small, 3)
    assert len({server.node for server in spread}) == 3
    assert {server.host for server in spread} <= DEFAULT_HOSTS
    expected.check_active(*spread)
    stacked = nova.boot_many(expected.ssd_small, 3)
    assert {server.host for server in stacked} == {"ssd1"}
    expected.check_active(*stacked)

    with_gpu = nova.boot(expected.gpu)
    assert with_gpu.host == "gpu1"
    expected.check_active(with_gpu, also={with_gpu.id: {"gpu1": SMALL, "gpu1_card0": {"VGPU": 1}}})
    # Three of these four would fit, and none may be kept.
    expected.check_refused(*nova.boot_many(expected.gpu, 4))

    on_a_node = nova.boot(expected.small, host="rack1", hypervisor_hostname="rack1-b")
    assert (on_a_node.host, on_a_node.node) == ("rack1", "rack1-b")
    expected.check_active(on_a_node)


def groups(expected):
    nova = expected.nova
    apart = {"group": nova.new_group("anti-affinity")}
    members = nova.boot_many(expected.ssd_small, 2, hints=apart)
    assert {member.host for member in members} == SSD_HOSTS
    expected.check_active(*members)
    expected.check_refused(nova.boot(expected.ssd_small, hints=apart))

    apart = {"group": nova.new_group("anti-affinity")}
    with ThreadPoolExecutor() as pool:
        members = list(pool.map(lambda _: nova.boot(expected.small, hints=apart), DEFAULT_HOSTS))
    assert {member.host for member in members} == DEFAULT_HOSTS
    expected.check_active(*members)

    together = {"group": nova.new_group("affinity")}
    members = [*nova.boot_many(expected.small, 2, hints=together), nova.boot(expected.small, hints=together)]
    assert len({member.host for member in members}) == 1
    expected.check_active(*members)


def moves(expected, server):
    nova = expected.nova
    resized = nova.resize(server, expected.ssd_large)
    migration = expected.check_moving(server, resized, SMALL, LARGE)
    expected.check_active(nova.confirm(resized), size=LARGE, also={migration: None})

    migrated = nova.migrate(resized)
    migration = expected.check_moving(resized, migrated, LARGE, LARGE)
    reverted = nova.revert(migrated)
    assert reverted.host == resized.host
    expected.check_active(reverted, size=LARGE, also={migration: None})

    moved = nova.live_migrate(reverted)
    assert {moved.host, reverted.host} == SSD_HOSTS
    expected.check_active(moved, size=LARGE)
    return moved


def a_stray_keeps_its_shard_until_it_is_resized(expected, stray):
    nova = expected.nova
    migrated = nova.migrate(stray)
    assert migrated.host == "ssd2"
    migration = expected.check_moving(stray, migrated, SMALL, SMALL)
    expected.check_active(nova.confirm(migrated), also={migration: None})

    resized = nova.resize(migrated, nova.new_flavor(vcpus=2, ram=1024, disk=2))
    assert resized.host in {"hdd1", "hdd2"}
    migration = expected.check_moving(migrated, resized, SMALL, LARGE)
    expected.check_active(nova.confirm(resized), size=LARGE, also={migration: None})


def rebuild_and_shelve(expected, server):
    nova = expected.nova
    image = expected.cloud.new_image(name="newer")
    rebuilt = nova.rebuild(server, image)
    assert (rebuilt.host, rebuilt.image) == (server.host, image)
    expected.check_active(rebuilt, size=LARGE)

    assert nova.shelve(rebuilt).status == "SHELVED_OFFLOADED"
    expected.check({server.id: None})
    unshelved = nova.unshelve(rebuilt)
    assert unshelved.host in SSD_HOSTS
    expected.check_active(unshelved, size=LARGE)
    return unshelved


def a_server_with_two_cards(expected, ours):
    """The server needs both cards of a host, so every move must claim the other host's."""
    nova = expected.nova
    cards = {"resources1:FPGA": "1", "resources2:FPGA": "1", "group_policy": "isolate"}
    extra_specs = cards | {"trait:STORAGE_DISK_SSD": "required"}
    flavor = nova.new_flavor(extra_specs=extra_specs)

    def held_by(server, size=SMALL):
        return {server.node: size, f"{server.node}_card0": {"FPGA": 1}, f"{server.node}_card1": {"FPGA": 1}}

    def check_active(server, also=None, size=SMALL):
        expected.check_active(server, also={server.id: held_by(server, size)} | (also or {}))
        return server

    server = check_active(nova.boot(flavor))
    moves = {row["instance"]: row["to"] for row in ours.rows("rebalance", "--no-pack", "--drain", server.host)}
    assert {moves[server.id], server.host} == SSD_HOSTS
    for finish in (nova.revert, nova.confirm):
        migrated = nova.migrate(server)
        migration = nova.migrations(migrated)[-1]["uuid"]
        expected.check({migration: held_by(server), server.id: held_by(migrated)})
        expected.check_refused(nova.boot(flavor))
        server = check_active(finish(migrated), {migration: None})
    server = check_active(nova.live_migrate(server))
    server = check_active(nova.rebuild(server, expected.cloud.new_image(name="newer")))
    nova.shelve(server)
    expected.check({server.id: None})
    server = check_active(nova.unshelve(server))

    resized = nova.resize(server, nova.new_flavor(vcpus=2, ram=1024, disk=2, extra_specs=extra_specs))
    migration = nova.migrations(resized)[-1]["uuid"]
    expected.check({migration: held_by(server), server.id: held_by(resized, LARGE)})
    server = check_active(nova.confirm(resized), {migration: None}, LARGE)
    evacuate(expected, server, lambda each: held_by(each, LARGE))
    expected.delete(server)


def evacuate(expected, server, held_by=lambda server: {server.node: LARGE}):
    nova = expected.nova
    expected.cloud.kill(server.host)
    nova.update_service(server.host, forced_down=True)
    evacuated = nova.evacuate(server)
    assert {evacuated.host, server.host} == SSD_HOSTS
    # The dead host's allocation stays until that host is back and has cleaned up.
    expected.check_active(evacuated, also={server.id: held_by(server) | held_by(evacuated)})
    expected.cloud.start_compute(server.host)
    nova.update_service(server.host, forced_down=False)
    expected.check_active(evacuated, also={server.id: held_by(evacuated)})


def the_history_names_each_operation(ours, server):
    def read_accounts():
        return ours.rows("why", server.id)

    accounts = eventually(read_accounts, lambda found: found[-1]["operation"] == "evacuate")
    first, second = server.host, (SSD_HOSTS - {server.host}).pop()
    assert [(each["operation"], each["source_host"]) for each in accounts[:5]] == [
        ("resize", first),
        ("migrate", second),
        ("live-migrate", second),
        ("rebuild", first),
        ("unshelve", None),
    ]
    assert accounts[-1]["source_host"] in SSD_HOSTS
    assert f"Source   {first}\n" in ours.run("why", accounts[0]["request_id"]).stdout
    assert f"for {accounts[0]['name']} ({server.id})" in ours.run("why", server.id).stdout

    refused = ours.rows("history", "--refused")
    assert {(each["operation"], each["project"]) for each in refused} == {("boot", PROJECT)}
    log = ours.log.read_text()
    for each in refused:
        lines = [line for line in log.splitlines() if " INFO " in line and each["request_id"] in line]
        assert sum("removed the last" in line for line in lines) == 1, lines


@pytest.fixture
def ours(cloud):
    scheduler = Shardsched(cloud, settings=SETTINGS)
    yield scheduler
    scheduler.stop()


@pytest.mark.timeout(1200)
def test_servers_go_through_their_whole_life_cycle(expected, ours):
    cloud, nova = expected.cloud, expected.nova
    # Most clouds have this setting, with which nova-scheduler drops the calls that reach it while it stops.
    with stock_scheduler(cloud, settings={"oslo_messaging_rabbit": {"use_queue_manager": False}}) as stock:
        old_timer, stray = nova.boot(expected.ssd_small, host="ssd1"), nova.boot(expected.small, host="ssd1")
        expected.check_active(old_timer, stray)
        tpm_host = boot_with_a_tpm(expected)
        # In the middle of an upgrade, nova-scheduler may require a trait that the computes do not report yet.
        assert tpm_host == "hdd2" or OF_COMPUTES < UNDER_TEST
        make_shards(nova)
        a_trial_stays_off_the_queue(cloud)
        check_before_the_switch(expected, ours, old_timer, stray)
        cut_over_under_load(expected, stock, ours)

        assert consumers(cloud.transport_url, "scheduler") == 1
        side_jobs(cloud)
        # This command waits for a sync pass, after which the weighers no longer count the servers just deleted.
        ours.rows("explain", "--flavor", expected.small)
        boots(expected)
        assert boot_with_a_tpm(expected) == tpm_host
        a_server_with_two_cards(expected, ours)
        groups(expected)
        a_stray_keeps_its_shard_until_it_is_resized(expected, stray)
        evacuate(expected, rebuild_and_shelve(expected, moves(expected, old_timer)))
        the_history_names_each_operation(ours, old_timer)
        assert ours.run("audit").returncode == 0

        cut_over_under_load(expected, ours, stock)
    expected.delete(*nova.servers())
    assert expected.expected == {}
    kept = ours.log.read_text() + ours.ledger_text()
    assert [secret for secret in (TOKEN, *cloud.cell_transport_urls.values()) if secret in kept] == []
    assert "Traceback" not in kept
