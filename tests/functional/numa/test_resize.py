"""Resizes and moves of instances that have exact CPUs, pages and devices."""

import pytest

from harness.machines import cpus_in, numa_host, only_placement, pool, pool_request
from shardsched.api import Refused

PARTS = {"huge_pages": [{"size_kb": 2048, "count": 512}], "devices": [{"model": "a100", "count": 2}]}
HUGE = {"policy": "bound", "huge_pages": {"size_kb": 2048}}


@pytest.fixture
def cloud(deploy):
    cloud = deploy()
    cloud.client.report({"hosts": [numa_host(name, nodes=1, each=[PARTS]) for name in ("a", "b")]})
    return cloud


def everything(name, cpus=4, **fields):
    pools = pool(cpus, siblings="required"), pool(1, "side", "shared")
    return pool_request(name, *pools, memory_mb=768, memory=HUGE, devices=[{"model": "a100"}], **fields)


def test_a_resize_keeps_the_current_assignment_and_needs_only_the_difference(cloud):
    client = cloud.client
    only_placement(client.schedule(pool_request("first", pool(2), host="a", devices=[{"model": "a100"}])))
    before = only_placement(client.schedule(everything("vm", host="a")))
    client.release(["first"])
    same = only_placement(client.resize("vm", {"MEMORY_MB": 1024}))
    assert (same.cpusets["app"], same.devices, same.huge_pages) == (before.cpusets["app"], before.devices, {"0": 512})
    grown = only_placement(client.resize("vm", {"VCPU": 7, "device:a100": 2}))
    assert cpus_in(grown.cpusets["app"]) > cpus_in(before.cpusets["app"])
    assert (len(cpus_in(grown.cpusets["app"])), len(grown.devices)) == (6, 2)

    for size, words in ({"pool:app": 8}, "CPUs"), ({"MEMORY_MB": 1026}, "huge pages"), ({"device:a100": 3}, "devices"):
        refusal = client.resize("vm", size)
        assert isinstance(refusal, Refused)
        assert words in refusal.message
    assert "did you mean 'pool:side'" in client.resize("vm", {"pool:sid": 2}).message
    assert client.cpusets("a").exclusive == grown.cpusets["app"]

    cloud.ledger.set_enabled(["a"], False)
    shrunk = only_placement(client.resize("vm", {"pool:app": 2, "device:a100": 0}))
    assert cpus_in(shrunk.cpusets["app"]) < cpus_in(grown.cpusets["app"])
    assert (shrunk.devices, next(client.allocations()).resources["VCPU"]) == ((), 3)
    assert cloud.findings() == ()


@pytest.mark.parametrize(("ending", "stays"), [("confirm", "b"), ("revert", "a")])
def test_a_move_holds_an_assignment_on_both_hosts_until_it_ends(cloud, ending, stays):
    client = cloud.client
    running = everything("vm", host="a")
    running["cpu_pools"][0]["cpuset"], running["devices"][0]["ids"] = "2-3,6-7", ["a100/1"]
    only_placement(client.adopt([running])[0])
    target = only_placement(client.move("vm", resources={"VCPU": 7}))
    assert (target.host, target.cpusets, target.huge_pages) == ("b", {"app": "0-2,4-6", "side": "3,7"}, {"0": 384})
    assert [client.cpusets(name).exclusive for name in "ab"] == ["2-3,6-7", "0-2,4-6"]
    assert isinstance(client.schedule(everything("other", 2)), Refused)
    assert cloud.findings() == ()
    getattr(client, ending)(["vm"])
    assert [name for name in "ab" if client.cpusets(name).exclusive] == [stays]
    assert only_placement(client.schedule(everything("other", 6))).host != stays


def test_a_reschedule_swaps_the_assignment_in_one_step(cloud):
    first = only_placement(cloud.client.schedule(everything("vm")))
    second = only_placement(cloud.client.reschedule("vm"))
    assert [cloud.client.cpusets(each.host).exclusive for each in (first, second)] == ["", second.cpusets["app"]]
