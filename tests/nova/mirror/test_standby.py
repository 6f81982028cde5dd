"""Tests that only one sync is active, and that requests can wait for its passes."""

import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.deployments import COMMAND, wait_until
from shardsched.adapters.nova.mirror import service
from shardsched.adapters.nova.mirror.service import SyncService
from shardsched.adapters.nova.rpc.sync_wakeup import SyncWakeupClient
from shardsched.api import Refused
from shardsched.cli.services.nova import SyncProcess
from shardsched.db.mirror.state import LeadershipLost, StaleMirror
from stack.fleet import Host, Instance, uuid_of
from stack.mirrored import new_uuid, on_every_database, small
from stack.rpc import plain_transport
from stack.schedulers import consumers

VM = uuid_of("vm")


def full_host():
    return [Host("a", resources=small(), instances=[Instance(VM, {"VCPU": 4})])]


def soon(seconds=30):
    return time.monotonic() + seconds


def start_sync(mirror, log):
    options = [part for file in mirror.files for part in ("--config-file", file)]
    with log.open("w") as output:
        process = subprocess.Popen([*COMMAND, *options, "nova", "sync"], stdout=output, stderr=output)
    mirror.callback(process.wait)
    mirror.callback(process.kill)
    return process


@on_every_database
def test_a_sync_that_lost_its_lease_writes_nothing(mirror_of):
    mirror = mirror_of(full_host())
    standby = mirror.new_sync()
    assert not standby.take_over()

    def take_over():
        mirror.in_ledger("UPDATE mirror SET expires_at = 0")
        mirror.allocate(VM, {"a": {"VCPU": 2}})
        standby.run_pass()

    mirror.allocate(VM, {"a": {"VCPU": 3}})
    with pytest.raises(LeadershipLost):
        mirror.run_pass(after_reading=take_over)
    with pytest.raises(LeadershipLost):
        mirror.run_pass()
    assert mirror.used() == {"a": 2}
    # When the sync regains the lease, it must not trust its cached view of the ledger.
    mirror.sql("cell1", "UPDATE services SET disabled = 1")
    standby.run_pass()
    standby.step_down()
    mirror.sql("cell1", "UPDATE services SET disabled = 0")
    mirror.run_pass()
    assert (mirror.used(), mirror.hosts()["a"].enabled) == ({"a": 2}, True)


def test_a_pass_that_fails_half_way_loses_nothing(mirror_of):
    mirror = mirror_of(full_host())
    mirror.delete(VM)
    with pytest.raises(ZeroDivisionError):
        mirror.run_pass(after_reading=lambda: 1 / 0)
    mirror.run_pass()
    assert mirror.used() == {}


def test_a_pass_that_had_already_begun_does_not_end_the_wait(mirror_of):
    mirror = mirror_of(full_host())
    state, waits = mirror.ledger.mirror, []
    with ThreadPoolExecutor() as pool:

        def begin_waiting():
            waits.append(pool.submit(state.wait_for_pass, soon()))
            wait_until(lambda: state.status().last_requested_full_pass, "the request for a pass")

        mirror.run_pass(after_reading=begin_waiting)
        with pytest.raises(TimeoutError):
            waits[0].result(0.2)
        mirror.run_pass()
        assert waits[0].result().last_finished_pass == 3


def test_concurrent_waits_share_one_pass(mirror_of, monkeypatch):
    mirror = mirror_of(full_host())
    state, numbers = mirror.ledger.mirror, []
    request_pass = state.request_pass

    def request_and_record(**scope):
        numbers.append(number := request_pass(**scope))
        return number

    monkeypatch.setattr(state, "request_pass", request_and_record)
    with ThreadPoolExecutor(8) as pool:
        waits = [pool.submit(state.wait_for_pass, soon(), is_quick_pass=bool(number % 2)) for number in range(8)]
        wait_until(lambda: len(numbers) == 8, "every request for a pass")
        mirror.run_pass()
        assert [wait.result().last_started_pass for wait in waits] == [2] * 8
    assert state.requested_passes() == (False, False)


def test_waiting_for_a_pass_turns_a_stale_refusal_into_a_host(mirror_of):
    mirror = mirror_of(full_host())
    mirror.sync.step_down()
    mirror.delete(VM)
    request = mirror.request(new_uuid())
    assert isinstance(mirror.schedule(request), Refused)
    with pytest.raises(StaleMirror, match=r"is stale, \d+ s old: no `shardsched nova sync` is running"):
        mirror.ledger.mirror.wait_for_pass(soon(0.1))
    assert mirror.hosts()["a"].enabled
    mirror.callback(SyncService(mirror.ledger, mirror.settings).stop)
    mirror.ledger.mirror.wait_for_pass(soon())
    assert mirror.hold(request) == "a"


def test_a_message_over_the_broker_starts_a_requested_pass(quick_mirror_of, monkeypatch):
    for name in ("_POLL_SECONDS", "_MIN_IDLE_SECONDS", "_MAX_IDLE_SECONDS"):
        monkeypatch.setattr(service, name, 600)
    mirror = quick_mirror_of(full_host(), filled=False)
    state, transport = mirror.ledger.mirror, plain_transport(mirror.fleet)
    mirror.callback(transport.cleanup)
    client = SyncWakeupClient(transport, "scheduler")
    client.wake_syncs()  # It is no error that no sync is listening.
    mirror.callback(SyncProcess(transport, mirror.ledger, mirror.settings).stop)
    wait_until(lambda: state.status().last_finished_pass, "the first pass")
    wait_until(lambda: consumers(mirror.fleet.transport_url, "scheduler_sync"), "the sync to listen")
    for _ in range(3):
        assert state.wait_for_pass(soon(), wake_sync=client.wake_syncs).error is None


def test_a_stale_mirror_names_the_unreachable_database(quick_mirror_of):
    mirror = quick_mirror_of(full_host())
    mirror.sync.step_down()
    state = mirror.ledger.mirror
    mirror.callback(SyncService(mirror.ledger, mirror.settings).stop)
    state.wait_for_pass(soon())
    mirror.sql("placement", "RENAME TABLE allocations TO away")
    try:
        wait_until(lambda: state.status().error, "the failure")
        with pytest.raises(StaleMirror, match=r"is stale.*\[placement_database\]"):
            state.wait_for_pass(soon(0.1))
        assert mirror.hosts()["a"].enabled
    finally:
        mirror.sql("placement", "RENAME TABLE away TO allocations")
    assert state.wait_for_pass(soon()).error is None


def test_a_standby_takes_over_from_a_frozen_process_within_ten_seconds(mirror_on, mariadb, tmp_path):
    mirror = mirror_on(mariadb.new_database(), full_host(), filled=False)
    state, log = mirror.ledger.mirror, tmp_path / "sync.log"
    active = start_sync(mirror, log)
    state.wait_for_pass(soon(60))
    mirror.callback(SyncService(mirror.ledger, mirror.settings).stop)
    active.send_signal(signal.SIGSTOP)
    mirror.delete(VM)
    state.wait_for_pass(soon(10))
    active.send_signal(signal.SIGCONT)
    wait_until(lambda: "Another sync has taken over" in log.read_text(), "the first to notice")
    assert mirror.used() == {}


def test_the_command_outlasts_a_missing_column(quick_mirror_of, tmp_path):
    mirror = quick_mirror_of(full_host(), filled=False)
    mirror.sql("placement", "ALTER TABLE allocations RENAME COLUMN used TO amount")
    try:
        process = start_sync(mirror, log := tmp_path / "sync.log")
        wait_until(lambda: "lacks the column allocations.used" in log.read_text(), "the warning")
    finally:
        mirror.sql("placement", "ALTER TABLE allocations RENAME COLUMN amount TO used")
    mirror.ledger.mirror.wait_for_pass(soon())
    assert (process.poll(), mirror.used()) == (None, {"a": 4})
    assert "Traceback" not in log.read_text()
