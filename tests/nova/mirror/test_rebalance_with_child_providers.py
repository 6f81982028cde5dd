"""`rebalance` counts the devices on child providers when it chooses sources and destinations."""

import pytest

from stack.fleet import Host, Instance, uuid_of
from stack.rpc import primitive_of, request_spec
from stack.shardsched_service import Shardsched
from stack.stored_servers import delete_stored, store_specs


@pytest.fixture
def plan_moves(fleet):
    """Takes each host's number of FPGAs and the vCPUs of its servers, each of which uses one FPGA."""

    def plan(hosts, *flags):
        seeded, specs = [], []
        for name, (fpgas, sizes) in hosts.items():
            servers = [
                Instance(uuid_of(f"{name}-{number}"), {"VCPU": vcpus, "MEMORY_MB": 512, "DISK_GB": 1, "FPGA": 1})
                for number, vcpus in enumerate(sizes)
            ]
            resources = {"VCPU": 64, "MEMORY_MB": 65536, "DISK_GB": 1000}
            seeded.append(Host(name, resources=resources, children={"card": {"FPGA": fpgas}}, instances=servers))
            for server in servers:
                size = {"vcpus": server.resources["VCPU"], "ram": 512, "disk": 1}
                specs.append(request_spec(**size, extra_specs={"resources1:FPGA": "1"}))
                specs[-1].instance_uuid = server.uuid
        fleet.seed(seeded)
        delete_stored(fleet)
        store_specs(fleet, map(primitive_of, specs))
        return sorted((row["from"], row["to"]) for row in Shardsched(fleet).rows("rebalance", *flags))

    yield plan
    delete_stored(fleet)


def test_packing_empties_the_host_with_fewer_devices_in_use_although_it_uses_more_cpus(plan_moves):
    assert plan_moves({"three": (4, [2, 2, 2]), "one": (4, [16])}) == [("one", "three")]


def test_levelling_sends_a_host_no_more_servers_than_it_has_free_devices(plan_moves):
    hosts = {"busy": (8, [8] * 8), "one-free": (1, []), "none-free": (1, [1]), "two-free": (3, [8])}
    assert plan_moves(hosts, "--level") == [("busy", "one-free"), ("busy", "two-free"), ("busy", "two-free")]
