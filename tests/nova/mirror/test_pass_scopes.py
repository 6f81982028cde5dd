"""A pass that reads only part of the cloud misses nothing that its caller relies on."""

import datetime
import time

import pytest

from shardsched.adapters.nova.mirror.readers import write_times
from shardsched.adapters.nova.mirror.readers.change_tracker import ReadScope
from stack.fleet import Host
from stack.mirrored import new_uuid, small


@pytest.fixture
def mirror(quick_mirror_of):
    return quick_mirror_of([Host("a", resources=small(), children={"card": {"VGPU": 2}})])


def test_a_quick_pass_reads_allocations_and_services_but_does_not_count_as_a_full_pass(mirror):
    wanted = mirror.ledger.mirror.request_pass()
    mirror.allocate(new_uuid(), {"a": {"VCPU": 3}, "a_card": {"VGPU": 1}})
    mirror.sql("cell1", "UPDATE services SET disabled = 1")
    mirror.sync.run_pass(ReadScope(is_quick_pass=True))
    host = mirror.hosts()["a"]
    assert (host.used["VCPU"], host.used["VGPU"], host.enabled) == (3, 1, False)
    status = mirror.ledger.mirror.status()
    assert (status.has_finished(wanted, is_quick_pass=True), status.has_finished(wanted)) == (True, False)


def test_a_quick_pass_sees_a_release_even_if_a_new_allocation_keeps_the_count_the_same(mirror):
    first, second, quick = new_uuid(), new_uuid(), ReadScope(is_quick_pass=True)
    mirror.allocate(first, {"a": {"VCPU": 3}})
    mirror.sync.run_pass(quick)
    mirror.fleet.placement.release(first)
    mirror.allocate(second, {"a": {"VCPU": 1}})
    mirror.sync.run_pass(quick)
    assert mirror.used() == {"a": 1}
    mirror.fleet.placement.release(second)
    mirror.sync.run_pass(quick)
    assert mirror.used() == {}


def test_a_quick_pass_sees_a_renamed_node(mirror):
    mirror.sql("cell1", "UPDATE compute_nodes SET hypervisor_hostname = 'renamed'")
    mirror.sync.run_pass(ReadScope(is_quick_pass=True))
    assert list(mirror.nodes()) == ["renamed"]


def test_a_pass_that_skips_idle_tables_sees_every_write_to_one(mirror, monkeypatch):
    monkeypatch.setattr(write_times, "_SETTLE_TIME", datetime.timedelta(seconds=2))
    routine, vm = ReadScope(skips_idle_tables=True), new_uuid()
    time.sleep(3)
    mirror.sync.run_pass(routine)
    for amount in (1, 2, 3):
        mirror.allocate(vm, {"a": {"VCPU": amount}})
        mirror.sync.run_pass(routine)
        assert mirror.used() == {"a": amount}
    mirror.fleet.placement.release(vm)
    time.sleep(3)
    mirror.sync.run_pass(routine)
    assert mirror.used() == {}
