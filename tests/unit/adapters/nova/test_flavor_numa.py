"""Tests the NUMA cells that `--flavor` derives from a flavor, which nova-api would otherwise have derived."""

import pytest

from shardsched.adapters.nova.objects.request_spec import read_spec
from shardsched.adapters.nova.refusals import Refusal
from shardsched.adapters.nova.request_spec.pinning import topology_of

UNEVEN = {"hw:numa_cpus.0": "0-1", "hw:numa_cpus.1": "2-4", "hw:numa_mem.0": "1024", "hw:numa_mem.1": "3072"}


def cells_of(vcpus, specs):
    flavor = {"vcpus": vcpus, "memory_mb": 4096, "root_gb": 1, "extra_specs": {"hw:numa_nodes": "2"} | specs}
    return topology_of(read_spec({"flavor": flavor})).cells


def test_every_vcpu_is_in_one_cell():
    assert [(sorted(cell.cpuset), cell.memory) for cell in cells_of(4, {})] == [([0, 1], 2048), ([2, 3], 2048)]
    assert [(sorted(cell.cpuset), cell.memory) for cell in cells_of(5, UNEVEN)] == [([0, 1], 1024), ([2, 3, 4], 3072)]


@pytest.mark.parametrize(
    ("specs", "cause"),
    [
        ({}, "5 vCPUs and 4096 MB cannot be split evenly over hw:numa_nodes=2"),
        (UNEVEN | {"hw:numa_cpus.1": "2-3"}, "must list each of the vCPUs 0 to 4 once"),
        (UNEVEN | {"hw:numa_mem.1": "1024"}, "adds up to 2048 MB, and the flavor has 4096 MB"),
        ({"hw:numa_cpus.0": "0-4"}, "needs hw:numa_cpus.N for exactly the nodes 0 to 1"),
    ],
)
def test_a_split_that_nova_rejects_is_refused(specs, cause):
    with pytest.raises(Refusal, match=cause):
        cells_of(5, specs)
