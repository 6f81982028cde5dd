"""The decisions that carry out a plan under Nova: what may move, what starts next, and how a move goes on."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from shardsched.adapters.nova.databases.servers import Server
from shardsched.adapters.nova.migration.migrations import InstanceFault, Migration, ServerProgress
from shardsched.adapters.nova.migration.next_step import AbortMigration, ConfirmMigration, EndMove, next_step
from shardsched.adapters.nova.migration.restrictions import MigrationRestrictions
from shardsched.adapters.nova.migration.server_states import ComputeHost, ServerState
from shardsched.adapters.nova.migration.start_order import (
    ConcurrencyLimits,
    PlannedMigration,
    choose_next,
    hosts_by_moving_server,
)
from shardsched.adapters.nova.objects.request_spec import PciRequest
from shardsched.model.reports.moves import MoveRecord, MoveStatus
from shardsched.model.requests.request import Flavor, Image, Request

HOST = ComputeHost("service", 74, True, "QEMU", 8_002_000)
RUNNING = ServerState(Server("vm", "vm", "a", "cell"), "active", power_state=1)
TPM = {"hw:tpm_version": "2.0"}


def request(extra_specs=None, resources=None, **fields):
    return Request(("vm",), resources or {"VCPU": 1}, flavor=Flavor("small", extra_specs or {}), **fields)


def with_pci(**fields):
    return RUNNING._replace(pci_requests=(PciRequest(**fields),))


@pytest.mark.parametrize(
    ("state", "moved", "host", "obstacle", "moves_when_stopped"),
    [
        (RUNNING, request(), HOST, None, True),
        (RUNNING, request(), HOST._replace(is_up=False), "host is down", False),
        (RUNNING, request(), HOST._replace(hypervisor_type="ironic"), "bare metal", False),
        (RUNNING._replace(task_state="image_snapshot"), request(), HOST, "busy", False),
        (RUNNING._replace(power_state=4), request(), HOST, "not running", True),
        (RUNNING._replace(has_accelerator_port=True), request(), HOST, "accelerator", False),
        (RUNNING, request({"accel:device_profile": "fpga"}), HOST, "accelerator", False),
        (RUNNING._replace(has_share=True), request(), HOST, "share", True),
        (RUNNING._replace(has_share=True), request(), HOST._replace(service_version=72), "share", False),
        (RUNNING, request(resources={"MEM_ENCRYPTION_CONTEXT": 1}), HOST, "encrypted memory", True),
        (RUNNING, request(image=Image(properties={"hw_tpm_version": "2.0"})), HOST, "TPM", True),
        (RUNNING, request(TPM | {"hw:tpm_secret_security": "host"}), HOST, None, True),
        (RUNNING, request(TPM | {"hw:tpm_secret_security": "host"}), HOST._replace(service_version=70), "TPM", True),
        (with_pci(alias_name="gpu", spec=({"live_migratable": "false"},)), request(), HOST, "PCI", True),
        (with_pci(alias_name="gpu", spec=({"live_migratable": "true"},)), request(), HOST, None, True),
        (with_pci(spec=({"physical_network": "sriov"},)), request(), HOST, None, True),
        (RUNNING, request(resources={"VGPU": 1}), HOST, None, True),
        (RUNNING, request(resources={"VGPU": 1}), HOST._replace(hypervisor_version=8_000_000), "vGPU", True),
    ],
)
def test_a_server_that_nova_cannot_migrate_has_an_obstacle(state, moved, host, obstacle, moves_when_stopped):
    restrictions = MigrationRestrictions({"a": host})
    found = restrictions.obstacle(state, moved)
    assert obstacle in found if obstacle else found is None
    assert (restrictions.obstacle(state._replace(vm_state="stopped"), moved) is None) == moves_when_stopped


@pytest.mark.parametrize(
    ("vm_state", "skips_check", "allowed"),
    [
        ("active", False, {"a", "newer"}),
        ("active", True, {"a", "newer", "older"}),
        ("stopped", False, {"a", "newer", "older"}),
    ],
)
def test_a_destination_needs_the_same_hypervisor_and_one_node(vm_state, skips_check, allowed):
    hosts = {
        "a": HOST,
        "newer": HOST._replace(hypervisor_version=10_000_000),
        "older": HOST._replace(hypervisor_version=7_000_000),
        "other": HOST._replace(hypervisor_type="VMware"),
        "cluster": HOST._replace(node_count=2),
    }
    rules = list(
        MigrationRestrictions(hosts, skips_version_check=skips_check).destination_rules(
            RUNNING._replace(vm_state=vm_state)
        )
    )

    def passes(name, rule):
        value = (
            f"{hosts[name].hypervisor_type} {hosts[name].hypervisor_version}" if rule.field == "hypervisor" else name
        )
        return (value in rule.values) != rule.negate

    assert {name for name in hosts if all(passes(name, rule) for rule in rules)} == allowed


@pytest.mark.parametrize("seed", range(20))
def test_every_migration_starts_within_the_limits_and_after_those_that_it_waits_for(seed):
    rng = random.Random(seed)
    limits = ConcurrencyLimits(rng.randint(1, 6), rng.randint(1, 3))
    pending = []
    for number in range(30):
        earlier = frozenset(each.instance for each in pending if rng.random() < 0.05)
        pending.append(PlannedMigration(f"vm-{number}", *rng.sample("abcdef", 2), waits_for=earlier))
    running, ended = [], set()
    while pending or running:
        if planned := choose_next(pending, hosts_by_moving_server([], running), limits):
            assert planned.waits_for <= ended
            pending.remove(planned)
            running.append(planned)
            assert len(running) <= limits.total
            assert (
                max(Counter(host for it in running for host in (it.source, it.destination)).values()) <= limits.per_host
            )
        else:
            ended.add(running.pop(rng.randrange(len(running))).instance)


LIVE = MoveRecord(
    id=1,
    instance="vm",
    source="a",
    destination="b",
    reason="drain",
    detail="",
    is_live=True,
    started_at=1000,
    deadline=1600,
    request_id="req-1",
    cell="cell",
    previous_migration=6,
)
COLD = replace(LIVE, is_live=False)
UNANSWERED = replace(COLD, request_id=None)


def migration(status, kind="live-migration", **fields):
    return Migration(7, "uuid", "vm", kind, status, "a", "b", 1001)._replace(**fields)


def test_a_migration_counts_once_and_a_busy_host_does_not_delay_the_others():
    moving = hosts_by_moving_server([migration("accepted", destination=None)], [LIVE])
    assert moving == {"vm": {"a", "b"}}
    pending = [PlannedMigration("x", "c", "b"), PlannedMigration("y", "c", "d")]
    assert choose_next(pending, moving, ConcurrencyLimits(2, 1)) == pending[1]


def progress(vm_state, task_state, *migrations, last_request_id="req-1"):
    return ServerProgress(vm_state, task_state, migrations, last_request_id=last_request_id)


def unconfirmed(last_request_id="req-1", **fields):
    finished = migration("finished", **{"kind": "migration"} | fields)
    return progress("resized", None, finished, last_request_id=last_request_id)


@pytest.mark.parametrize(
    ("move", "server", "now", "expected"),
    [
        (LIVE, None, 1010, MoveStatus.CANCELLED),
        (LIVE, progress("active", None, migration("completed", id=6)), 1010, None),
        (UNANSWERED, ServerProgress("stopped", None), 1100, MoveStatus.FAILED),
        (LIVE, ServerProgress("active", "migrating"), 1100, None),
        (LIVE, progress("active", "migrating", migration("running")), 1599, None),
        (LIVE, progress("active", "migrating", migration("queued")), 1601, AbortMigration),
        (LIVE, progress("active", "migrating", migration("accepted")), 1601, None),
        (LIVE, progress("active", None, migration("running")), 1601, None),
        (LIVE, progress("error", None, migration("running")), 1700, MoveStatus.FAILED),
        (LIVE, progress("active", None, migration("completed")), 9000, MoveStatus.COMPLETED),
        (LIVE, progress("active", None, migration("cancelled")), 9000, MoveStatus.CANCELLED),
        (
            replace(LIVE, called_at=1601),
            progress("active", None, migration("cancelled")),
            1602,
            MoveStatus.TIMED_OUT,
        ),
        (COLD, progress("stopped", "resize_migrating", migration("migrating", "migration")), 9000, None),
        (COLD, unconfirmed(), 9000, ConfirmMigration),
        (UNANSWERED, unconfirmed(), 9000, ConfirmMigration),
        (LIVE, progress("active", None, migration("completed"), last_request_id="req-2"), 9000, MoveStatus.COMPLETED),
        # Somebody else's resize or migration is never confirmed or aborted, even if it has the planned destination.
        (COLD, unconfirmed(last_request_id="req-2"), 1010, MoveStatus.CANCELLED),
        (
            LIVE,
            progress("active", "migrating", migration("running"), last_request_id="req-2"),
            9000,
            MoveStatus.CANCELLED,
        ),
        (UNANSWERED, unconfirmed(created_at=5000), 9000, MoveStatus.CANCELLED),
        (COLD, unconfirmed(kind="resize"), 1010, MoveStatus.CANCELLED),
        (COLD, unconfirmed(destination="c"), 1010, MoveStatus.CANCELLED),
        (
            COLD,
            ServerProgress(
                "resized", None, (migration("reverted", "migration"), migration("finished", "migration", id=8))
            ),
            1010,
            MoveStatus.CANCELLED,
        ),
    ],
)
def test_the_next_step_of_a_move(move, server, now, expected):
    step = next_step(move, server, now)
    assert (step.status if isinstance(step, EndMove) else step and type(step)) == expected


def test_a_failure_quotes_only_a_fault_of_its_own_migration():
    def message(fault):
        return next_step(LIVE, ServerProgress("active", None, (migration("error"),), fault), 1010).message

    assert message(InstanceFault(1002, "No valid host was found. ")) == "No valid host was found."
    assert message(InstanceFault(900, "An old fault")) == "Nova gave no cause; see the log of a"
