"""Tests gangs, preemption and reserved capacity on hosts whose CPUs and devices are assigned individually."""

import pytest

from harness.deployments import request
from harness.machines import cpus_in, numa_host, only_placement, pool, pool_request
from harness.queues import PREEMPTING, pass_time, statuses, submit, ticket_of, victims_of
from shardsched.api import Placed, Refused

A_GPU_EACH = [{"devices": [{"model": "a100", "count": 1}]}] * 2


@pytest.fixture
def cloud(make):
    """One host with two NUMA nodes, each of 8 CPUs and a GPU."""
    return make(PREEMPTING, fleet={"hosts": [numa_host("h", each=A_GPU_EACH)]})


def gpu(name, count=1, **fields):
    return {"instances": [name], "devices": [{"model": "a100", "count": count}]} | fields


def test_a_gangs_members_get_different_cpus_and_devices_or_none(cloud):
    def gang(name, size):
        wants = {"devices": [{"model": "a100"}], "gang": {"name": name, "size": size}}
        return [pool_request(f"{name}-{n}", pool(4, near_devices="required"), **wants) for n in range(size)]

    assert ([each.status for each in submit(cloud, *gang("three", 3))], cloud.placed()) == (["waiting"] * 3, {})
    first, second = map(only_placement, submit(cloud, *gang("two", 2)))
    assert cpus_in(first.cpusets["app"]).isdisjoint(cpus_in(second.cpusets["app"]))
    assert {first.devices[0].id, second.devices[0].id} == {"a100/0", "a100/1"}


def test_victims_are_those_on_the_one_numa_node_that_is_needed(cloud):
    cloud.client.schedule_many([pool_request("a", pool(5), priority=1), pool_request("b", pool(5))])
    [urgent] = submit(cloud, pool_request("urgent", pool(6), priority=9))
    assert victims_of(urgent) == ["b"]
    freed = cpus_in(cloud.client.cpusets("h").instances["b"]["app"])
    assert isinstance(cloud.client.schedule(pool_request("thief", pool(3))), Refused)
    cloud.client.release(["b"])
    assert cpus_in(only_placement(ticket_of(cloud, "urgent")).cpusets["app"]) & freed
    assert isinstance(cloud.client.schedule(pool_request("later", pool(3))), Placed)


def test_a_freed_device_is_kept_for_the_preemptor(cloud):
    cloud.client.schedule_many([gpu("x"), gpu("y"), request("bystander", priority=-1)])
    assert victims_of(submit(cloud, gpu("urgent", 2, priority=9))[0]) == ["x", "y"]
    cloud.client.release(["x"])
    assert "reserved for a queued request" in cloud.client.schedule(gpu("thief")).message
    cloud.client.release(["y"])
    assert len(only_placement(ticket_of(cloud, "urgent")).devices) == 2


def test_a_plain_request_preempts_pinned_cpus_and_keeps_them(make):
    resources = {"VCPU": {"total": 8, "allocation_ratio": 4.0}, "MEMORY_MB": 8192}
    cloud = make(PREEMPTING, fleet={"hosts": [numa_host("h", nodes=1, resources=resources)]})
    cloud.client.schedule(pool_request("pinned", pool(7)))
    assert victims_of(submit(cloud, request("urgent", vcpu=8, priority=9))[0]) == ["pinned"]
    cloud.client.release(["pinned"])
    assert isinstance(cloud.client.schedule(pool_request("thief", pool(7))), Refused)
    assert statuses(cloud, "urgent") == ["placed"]


def test_a_request_for_every_device_does_not_starve(cloud):
    submit(cloud, gpu("x"), gpu("y"), gpu("large", 2), gpu("impossible", 3))
    pass_time(cloud, 61)
    assert [each.held for each in cloud.client.pending()] == [("h",), ()]
    for name in "xy":
        cloud.client.release([name])
        submit(cloud, gpu(f"{name}-again"))
    assert list(cloud.placed()) == ["large"]
