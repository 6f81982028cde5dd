"""A scheduler reads a seeded fleet as it would a real one."""

import pytest
from nova import exception

from stack.fleet import Aggregate, Host, Instance, identical_hosts, uuid_of
from stack.rpc import SchedulerClient, request_spec, server_group

SIZE = {"VCPU": 2, "MEMORY_MB": 2048, "DISK_GB": 20}


@pytest.mark.slow
def test_requests_find_the_seeded_hosts(fleet, make_scheduler):
    existing = Instance(uuid_of("existing"), SIZE | {"VGPU": 1})
    hosts = [
        *identical_hosts(20),
        Host("gold", "cell2", traits=("CUSTOM_GOLD",)),
        Host("off", traits=("CUSTOM_GOLD",), service={"disabled": True}),
        Host("down", traits=("CUSTOM_GOLD",), service={"forced_down": True}),
        Host("gpu", children={"card": {"VGPU": 2}}, instances=[existing]),
        Host("ironic", nodes=("metal1", "metal2"), resources={"CUSTOM_METAL": 1}),
    ]
    fleet.seed(hosts, [Aggregate("edge", ["host00003", "host00005"], {"availability_zone": "edge"})])

    with make_scheduler(fleet), SchedulerClient(fleet) as client:
        client.announce(hosts)

        def nodes(spec):
            [selections] = client.select(spec)
            return {selection.nodename for selection in selections}

        assert nodes(request_spec(availability_zone="edge")) == {"host00003", "host00005"}
        assert nodes(request_spec(extra_specs={"trait:CUSTOM_GOLD": "required"})) == {"gold"}
        whole_node = {f"resources:{name}": "0" for name in SIZE} | {"resources:CUSTOM_METAL": "1"}
        assert nodes(request_spec(extra_specs=whole_node)) == {"metal1", "metal2"}

        gpu = {"resources:VGPU": "1"}
        apart = server_group("anti-affinity", members=[existing.uuid], hosts=["gpu"])
        with pytest.raises(exception.NoValidHost):
            client.select(request_spec(extra_specs=gpu, instance_group=apart))
        last_gpu = request_spec(extra_specs=gpu)
        assert nodes(last_gpu) == {"gpu"}
        assert fleet.placement.allocations(last_gpu.instance_uuid) == {"gpu": SIZE, "gpu_card": {"VGPU": 1}}
        with pytest.raises(exception.NoValidHost):
            client.select(request_spec(extra_specs=gpu))
