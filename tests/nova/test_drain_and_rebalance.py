"""`drain` and `rebalance` carry out their plans through the compute API, on a cloud of fake computes."""

import json
import random
import shlex
import signal
from collections import Counter
from contextlib import ExitStack, closing

import pytest
import sqlalchemy

from shardsched.db.moves import MoveStore
from shardsched.db.sql.database import Database
from shardsched.model.reports.moves import MoveRecord
from stack.clients import ApiError, eventually
from stack.cloud import Cloud
from stack.fleet import ADMIN_TOKEN, Host
from stack.shardsched_service import Shardsched

TPM = ("COMPUTE_SECURITY_TPM_2_0", "COMPUTE_SECURITY_TPM_TIS", "COMPUTE_SECURITY_TPM_SECRET_SECURITY_USER")
# The scheduler spreads, so it prefers the hosts in the order elsewhere, big, small, source.
SIZES = {"source": 32, "small": 64, "big": 128, "elsewhere": 256}
HOSTS = tuple(
    Host(
        name,
        "cell2" if name == "elsewhere" else "cell1",
        resources={"VCPU": size, "MEMORY_MB": 1024 * size, "DISK_GB": 10 * size},
        traits=TPM,
    )
    for name, size in SIZES.items()
)
ENDED = {"cancelled", "completed", "confirmed", "error", "failed", "reverted"}


@pytest.fixture(scope="module")
def cloud(rabbitmq, mariadb, tmp_path_factory):
    with Cloud(tmp_path_factory.mktemp("moves"), rabbitmq, mariadb, hosts=HOSTS) as running:
        yield running


@pytest.fixture(scope="module")
def ours(cloud):
    with Shardsched(cloud, db_sync=False) as scheduler:
        yield scheduler


class Operator:
    """Boots servers and runs commands, with credentials that lead only to the test's cloud."""

    def __init__(self, cloud, ours, cleanup):
        self.cloud, self.nova, self.ours, self._cleanup = cloud, cloud.compute, ours, cleanup
        self.credentials = {"OS_CLIENT_CONFIG_FILE": str(cloud.write_clouds_file()), "OS_CLOUD": "admin"}
        self._flavor = self.nova.new_flavor()

    def boot(self, count, host="source"):
        return sorted(self.nova.boot_many(self._flavor, count, host=host), key=lambda server: server.id)

    def start(self, command):
        process = self._cleanup.enter_context(self.ours.start_command(*shlex.split(command), **self.credentials))
        self._cleanup.callback(process.kill)
        return process

    def run(self, command, status=0):
        return finish(self.start(command), status)

    def rows(self, command, status=0):
        return [json.loads(line) for line in self.run(f"{command} --format json", status)[0].splitlines()]

    def hosts_of(self, *servers):
        return [self.nova.show(server.id).host for server in servers]

    def statuses_of(self, *servers):
        """Return the statuses of each server's migrations."""
        return [[migration["status"] for migration in self.nova.migrations(server)] for server in servers]

    def migrating(self):
        """Return the ids of the servers that have a migration in progress."""
        migrations = self.nova.get("/os-migrations")["migrations"]
        return {migration["instance_uuid"] for migration in migrations if migration["status"] not in ENDED}

    def update_row(self, table, server, **values):
        assignments = ", ".join(f"{name} = :{name}" for name in values)
        key = "uuid" if table == "instances" else "instance_uuid"
        with self.cloud.connect("cell1") as cell:
            cell.execute(sqlalchemy.text(f"UPDATE {table} SET {assignments} WHERE {key} = '{server.id}'"), values)

    def is_refused_by_nova(self, server, host):
        try:
            return self.nova.live_migrate(server, host).host == server.host
        except ApiError:
            return True


def finish(process, status=0):
    out, err = process.communicate(timeout=240)
    assert process.returncode == status, out + err
    assert "Traceback" not in err
    assert ADMIN_TOKEN not in out + err
    return out, err


def read_until(stream, text):
    assert any(text in line for line in iter(stream.readline, "")), f"the command ended without printing {text!r}"


@pytest.fixture
def operator(cloud, ours):
    with ExitStack() as cleanup:
        yield Operator(cloud, ours, cleanup)
    nova = cloud.compute
    servers = nova.servers()
    cloud.release_migrations(*servers)
    nova.delete(*(nova.wait(server.id) for server in servers))
    for host, service in nova.services().items():
        cloud.set_hypervisor(host)
        if service["status"] == "disabled" or service["forced_down"]:
            nova.update_service(host, status="enabled", forced_down=False)
    eventually(cloud.placement.all_allocations, lambda found: not found)


def test_a_drain_moves_what_nova_can_move_and_says_why_the_rest_stays(operator):
    nova = operator.nova
    running, stopped, locked, paused, with_device, unconfirmed = operator.boot(6)
    in_group = nova.boot(nova.new_flavor(), host="source", hints={"group": nova.new_group("affinity")})
    with_tpm = nova.boot(nova.new_flavor(extra_specs={"hw:tpm_version": "2.0"}), host="source")
    for server, action in ((stopped, "os-stop"), (locked, "lock"), (paused, "pause")):
        nova.act(server, action)
    nova.migrate(unconfirmed, "small")
    # The fake hypervisor has no PCI devices, so the server gets only the request, which is what the conductor checks.
    device = {"count": 1, "spec": [{"vendor_id": "10de"}], "alias_name": "gpu", "is_new": False, "request_id": None}
    operator.update_row("instance_extra", with_device, pci_requests=json.dumps([device]))
    operator.cloud.set_hypervisor("big", version=999)
    for server, host in ((running, "big"), (with_device, "small"), (with_tpm, "small"), (in_group, "small")):
        assert operator.is_refused_by_nova(server, host)

    script, warnings = operator.run("drain source --format shell --reason 'new $disks'", status=1)
    openstack = "openstack --os-compute-api-version 2.68"
    confirm = f"{openstack} server migration confirm {stopped.id}"
    assert set(script.splitlines()) == {
        f"{openstack} compute service set --disable '--disable-reason=new $disks' -- source nova-compute",
        f"{openstack} server migrate --host=small --wait --live-migration {running.id}",
        f"{openstack} server migrate --host=big --wait {stopped.id} && {confirm}",
    }
    assert (warnings.count("which is to be drained, but"), nova.services()["source"]["status"]) == (6, "enabled")

    rows = {row["instance"]: row for row in operator.rows("drain source --apply --reason 'new disks'", status=1)}
    assert [rows.pop(server.id)["status"] for server in (running, stopped)] == ["completed"] * 2
    expected = {
        locked.id: "it is locked",
        paused.id: "it is paused",
        with_device.id: "gpu is not live_migratable",
        unconfirmed.id: "has the status finished",
        in_group.id: "affinity group",
        with_tpm.id: "a TPM",
    }
    assert {server: expected.get(server, "?") in row["obstacle"] for server, row in rows.items()} == dict.fromkeys(
        expected, True
    )
    assert operator.hosts_of(running, stopped, locked) == ["small", "big", "source"]
    assert operator.statuses_of(running, stopped, unconfirmed) == [["error", "completed"], ["confirmed"], ["finished"]]
    assert nova.show(stopped.id).status == "SHUTOFF"
    assert nova.services()["source"]["disabled_reason"] == "new disks"


def test_a_failed_move_is_planned_again_to_another_host_and_is_in_the_history(operator):
    [server] = operator.boot(1)
    operator.cloud.fail_migrations(server, "big")
    operator.nova.update_service("source", status="disabled")
    out, _ = operator.run("rebalance --no-pack --apply")
    assert [line.split()[0] for line in out.splitlines()[3:7]] == ["started", "failed", "started", "completed"]
    assert (operator.hosts_of(server), operator.statuses_of(server)) == (["small"], [["failed", "completed"]])
    moves = [row for row in operator.rows("history") if row["instances"] == [server.id] and row["reason"]]
    assert [(move["source_host"], move["cause"]) for move in moves] == [
        ("source", "migration_failed"),
        ("source", None),
    ]
    assert {move["reason"] for move in moves} == {"drain: it is on source, which is disabled"}
    assert ADMIN_TOKEN not in operator.ours.ledger_text()


@pytest.mark.slow
def test_a_live_migration_is_aborted_at_its_time_out(operator):
    [server] = operator.boot(1)
    operator.cloud.hold_migrations(server)
    reason = "AUTO: Connection to libvirt lost"
    operator.nova.update_service("source", status="disabled", disabled_reason=reason)
    script, warnings = operator.run("drain source --format shell")
    assert ("--disable" in script, "Nova disabled source by itself" in warnings) == (False, True)
    move, stuck = operator.rows("drain source --apply --timeout 1", status=1)
    assert (move["status"], "aborted after 1 s" in stuck["obstacle"]) == ("timed_out", True)
    assert (operator.hosts_of(server), operator.statuses_of(server)) == (["source"], [["cancelled"]])
    assert operator.nova.services()["source"]["disabled_reason"] == reason


def test_a_drain_carries_on_after_a_kill_and_after_ctrl_c_and_repeats_nothing(operator):
    servers = stopped, running, _last = operator.boot(3)
    operator.nova.act(stopped, "os-stop")
    operator.cloud.hold_migrations(*servers)
    killed = operator.start("drain source --apply --max-per-host 2")
    eventually(operator.migrating, lambda found: found == {stopped.id, running.id})
    killed.kill()

    interrupted = operator.start("drain source --apply --max-concurrent 1")
    operator.cloud.release_migrations(stopped)
    read_until(interrupted.stdout, "completed  ")
    interrupted.send_signal(signal.SIGINT)
    read_until(interrupted.stderr, "no more moves will start")
    operator.cloud.release_migrations(*servers)
    finish(interrupted, status=130)
    assert operator.statuses_of(*servers) == [["confirmed"], ["completed"], []]

    out, _ = operator.run("drain source --apply")
    assert "Hosts that are now empty: 1 of 1." in out
    assert operator.statuses_of(*servers) == [["confirmed"], ["completed"], ["completed"]]


@pytest.mark.slow
def test_a_run_does_not_confirm_another_migration_to_the_destination_of_an_open_move(operator):
    """The move's call was accepted, but it failed before Nova made a migration, and its run was killed."""
    [server] = operator.boot(1)
    operator.nova.act(server, "os-stop")
    with closing(Database(operator.ours.ledger_url)) as database:
        moves = MoveStore(database)
        seen = moves.since(0)
        times = {"started_at": seen.read_at, "deadline": seen.read_at + 600}
        fields = {"source": "source", "destination": "big", "reason": "drain", "detail": "", "is_live": False}
        assert moves.add(MoveRecord(id=seen.next_id, instance=server.id, request_id="req-lost", **times, **fields))
    operator.nova.migrate(server, "big")
    move, _stuck = operator.rows("drain source --apply", status=1)
    assert (move["status"], operator.statuses_of(server)) == ("cancelled", [["finished"]])


@pytest.mark.slow
def test_two_runs_and_another_migration_stay_within_the_limit_together(operator):
    [other], servers = operator.boot(1, "big"), operator.boot(3)
    operator.cloud.hold_migrations(other, *servers)
    operator.nova.call(
        "POST", f"/servers/{other.id}/action", {"os-migrateLive": {"host": "small", "block_migration": "auto"}}
    )
    eventually(lambda: operator.statuses_of(other) == [["running"]])
    runs = [operator.start("drain source --apply --max-concurrent 2 --max-per-host 9") for _ in range(2)]
    for run in runs:
        read_until(run.stdout, "REASON")
    for server_count in range(1, 4):
        [server] = eventually(lambda: [it for it in servers if operator.statuses_of(it) == [["running"]]])
        assert operator.migrating() == {other.id, server.id}
        operator.cloud.release_migrations(server)
        eventually(lambda count=server_count: operator.statuses_of(*servers).count(["completed"]) == count)
    for run in runs:
        finish(run)
    assert operator.statuses_of(*servers) == [["completed"]] * 3


@pytest.mark.slow
def test_a_drain_plans_again_when_the_cloud_changes(operator):
    servers = first, second, deleted, locked = operator.boot(4)
    operator.cloud.hold_migrations(first)
    run = operator.start("drain --zone nova-is-not-a-zone --apply")
    assert "no zone is named" in finish(run, status=2)[1]
    operator.nova.new_aggregate("rack", ["source"])
    run = operator.start("drain --aggregate rack --apply")
    eventually(lambda: operator.statuses_of(first) == [["running"]])
    operator.nova.update_service("big", status="disabled")
    operator.nova.act(locked, "lock")
    operator.nova.delete(deleted)
    operator.ours.rows("explain", "--instance", second.id)  # This waits until the mirror has the changes.
    operator.cloud.release_migrations(*servers)
    assert "Planning again" in finish(run, status=1)[1]
    assert operator.hosts_of(first, second, locked) == ["big", "small", "source"]
    assert operator.statuses_of(first, second, locked) == [["completed"], ["completed"], []]


@pytest.mark.slow
def test_no_move_is_planned_to_another_hypervisor_or_cell_or_from_a_host_that_is_down(operator):
    [server] = operator.boot(1)
    operator.cloud.set_hypervisor("big", "other")
    operator.cloud.set_hypervisor("small", version=999)
    assert all(operator.is_refused_by_nova(server, host) for host in ("big", "small", "elsewhere"))
    [stuck] = operator.rows("drain source", status=1)
    assert "older hypervisor" in stuck["obstacle"]
    operator.cloud.set_hypervisor("small", version=1001)
    assert [row["to"] for row in operator.rows("drain source")] == ["small"]

    operator.update_row("instances", server, power_state=4)
    assert operator.is_refused_by_nova(server, "small")
    assert "its guest is not running" in operator.rows("drain source", status=1)[0]["obstacle"]
    operator.update_row("instances", server, power_state=1)
    ports = [{"id": "port", "vnic_type": "accelerator-direct", "network": {"subnets": [], "meta": {}}}]
    operator.update_row("instance_info_caches", server, network_info=json.dumps(ports))
    assert operator.is_refused_by_nova(server, "small")
    assert "accelerator" in operator.rows("drain source", status=1)[0]["obstacle"]
    operator.update_row("instance_info_caches", server, network_info="[]")
    operator.nova.update_service("source", forced_down=True)
    assert operator.is_refused_by_nova(server, "small")
    assert "its host is down" in operator.rows("drain source", status=1)[0]["obstacle"]
    operator.nova.update_service("source", forced_down=False)


@pytest.mark.slow
def test_levelling_moves_nothing_that_an_operator_has_just_moved(operator):
    nova = operator.nova
    flavor = nova.new_flavor(vcpus=8)
    by_hand, other = nova.boot(flavor, host="big"), nova.boot(flavor, host="source")
    nova.live_migrate(by_hand, "source")
    nova.act(nova.boot(flavor, host="source"), "lock")
    level = "rebalance --level --min-gap 5"
    assert {row["instance"] for row in operator.rows(f"{level} --cool-down 0")} == {by_hand.id, other.id}
    moves = operator.rows(f"{level} --apply --max-failures 99")
    assert [(row["instance"], row["reason"], row["status"]) for row in moves] == [(other.id, "level", "completed")]
    # When the cool-down is over, the server still does not return to the host that it came from.
    assert [(row["instance"], row["to"]) for row in operator.rows(f"{level} --cool-down 1")] == [(by_hand.id, "small")]


@pytest.mark.slow
def test_a_drain_stops_when_moves_keep_failing_and_levelling_then_pauses(operator):
    servers = operator.boot(3)
    for server in servers:
        operator.cloud.fail_migrations(server, "big", "small")
    _, err = operator.run("drain source --apply", status=1)
    assert "3 moves in a row did not complete" in err
    assert "starts no move for another" in operator.run("rebalance --level --apply", status=1)[1]
    assert operator.statuses_of(*servers) == [["failed", "failed"], ["failed"], []]


@pytest.mark.slow
def test_nova_refuses_no_planned_move_of_a_quiet_cloud(operator):
    """The preferred hosts are in another cell or have an older hypervisor, and some servers cannot be migrated."""
    nova, rng = operator.nova, random.Random(0)
    operator.cloud.set_hypervisor("big", version=999)
    servers = [*operator.boot(10), *nova.boot_many(nova.new_flavor(vcpus=2), 6, host="source")]
    for server, action in zip(rng.sample(servers, 6), ["lock", "pause", *["os-stop"] * 4], strict=True):
        nova.act(server, action)
    for policy, hosts in (("anti-affinity", ("source", "big")), ("affinity", ("source", "source"))):
        hints = {"group": nova.new_group(policy)}
        servers += [nova.boot(nova.new_flavor(), host=host, hints=hints) for host in hosts]
    servers += [nova.boot(nova.new_flavor(extra_specs={"hw:tpm_version": "2.0"}), host="source")]
    servers += [*operator.boot(3, "big"), *operator.boot(1, "elsewhere")]

    def apply(command, status=0):
        rows = operator.rows(f"{command} --apply --max-concurrent 4 --max-per-host 4", status)
        return Counter((row["reason"], row["status"]) for row in rows if "status" in row)

    moves = apply("rebalance --level --cool-down 0") + apply("drain source", status=1)
    nova.update_service("source", status="enabled")
    moves += apply("rebalance --limit 50")
    # Packing may have emptied the host, so it gets a server that cannot move.
    nova.act(operator.boot(1, "small")[0], "lock")
    moves += apply("drain small", status=1)
    assert moves.keys() == {(reason, "completed") for reason in ("level", "drain", "pack")}
    in_nova = Counter(status for each in operator.statuses_of(*servers) for status in each)
    assert in_nova.keys() == {"completed", "confirmed"}
    assert in_nova.total() == moves.total() > 25


@pytest.mark.slow
def test_wrong_credentials_change_nothing(operator):
    [server] = operator.boot(1)
    assert "need the admin role" in operator.run("drain source --apply --os-cloud member", status=2)[1]
    assert "missing was not found" in operator.run("drain source --apply --os-cloud missing", status=2)[1]
    assert "--lease is refused" in operator.run("drain source --apply --lease 5", status=2)[1]
    broken = operator.cloud.folder / "broken.yaml"
    broken.write_text(f"clouds: {{admin: [{ADMIN_TOKEN}")
    operator.credentials["OS_CLIENT_CONFIG_FILE"] = str(broken)
    assert "broken.yaml, line 1 is not valid YAML" in operator.run("drain source --apply", status=2)[1]
    assert (operator.statuses_of(server), operator.nova.services()["source"]["status"]) == ([[]], "enabled")

    variables = {"OS_AUTH_TYPE": "admin_token", "OS_ENDPOINT": operator.nova.url, "OS_TOKEN": ADMIN_TOKEN}
    operator.credentials = variables | {"OS_CLIENT_CONFIG_FILE": str(operator.cloud.write_clouds_file())}
    assert [row["status"] for row in operator.rows("drain source --apply")] == ["completed"]
