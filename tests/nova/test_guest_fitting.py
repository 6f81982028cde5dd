"""Compares the predicted fit of guests with Nova's own fitting.

Counting guests in flight depends on that prediction.
"""

import json
import os
import random
from collections import Counter

import nova.conf
import pytest
from differential import machines
from msgspec.structs import replace
from nova import exception, objects
from nova.pci.stats import PciDeviceStats
from nova.virt import hardware
from oslo_serialization import jsonutils

from shardsched.adapters.nova.mirror.node_numa import parse_numa_report
from shardsched.adapters.nova.objects.request_spec import NumaTopology, read_spec
from shardsched.adapters.nova.releases import CloudRelease
from shardsched.adapters.nova.request_spec.guest import guest_of
from shardsched.adapters.nova.request_spec.pinning import topology_of
from shardsched.engine.numa.guest.fit import fit_guest
from stack.rpc import request_spec

HOSTS = int(os.environ.get("GUEST_FITTING_HOSTS", "60"))
GUESTS_PER_HOST = 6
RATIOS = {"cpu_allocation_ratio": 2.0, "ram_allocation_ratio": 1.5}
PACKING = "packing_host_numa_cells_allocation_strategy"


class Compute:
    """Fits and accounts for guests as nova-compute does when it claims."""

    def __init__(self, rng):
        self.cells = machines.topology(rng, rng.choice(["split", "split", "legacy", "shared"]))
        self.devices = PciDeviceStats(self.cells, machines.pools(rng, len(self.cells)))

    def claim(self, spec):
        limits, requests = objects.NUMATopologyLimits(**RATIOS), spec.pci_requests.requests
        if "network_metadata" in spec:
            limits.network_metadata = spec.network_metadata
        fit = hardware.numa_fit_instance_to_host(self.cells, spec.numa_topology, {}, limits, requests, self.devices)
        if fit:
            self.cells = hardware.numa_usage_from_instance_numa(self.cells, fit)
            self.devices.apply_requests(requests, {}, fit.cells)
        return bool(fit)

    def report(self):
        return parse_numa_report(machines.columns(self.cells, self.devices.to_device_pools_obj()) | RATIOS)


def random_spec(rng):
    vcpus, ram = rng.choice([1, 2, 4, 4, 6]), rng.choice([512, 2048, 4096])
    spec = request_spec(vcpus=vcpus, ram=ram, extra_specs=machines.extra_specs(rng, vcpus, ram))
    if rng.random() < 0.4:
        machines.add_devices(rng, spec)
    if rng.random() < 0.2:
        machines.add_networks(rng, spec)
    return spec


def as_read(spec):
    return read_spec(json.loads(jsonutils.dumps(spec.obj_to_primitive())))


def outline(report):
    """Normalise a report for comparison. Nova drops an empty pool, and takes any of a core's threads."""
    cells = [(replace(it, pinned=0), [(core & it.pinned).bit_count() for core in it.cores]) for it in report.cells]
    return cells, [pool for pool in report.pools if pool.free]


@pytest.fixture(params=[False, True], ids=["spreading", "packing"])
def packs(request):
    nova.conf.CONF.set_override(PACKING, request.param, "compute")
    yield request.param
    nova.conf.CONF.clear_override(PACKING, "compute")


def test_each_guests_predicted_fit_matches_the_computes(packs):
    fit_counts, faults = Counter(), []
    for seed in range(HOSTS):
        rng = random.Random(seed)
        compute = Compute(rng)
        for _ in range(GUESTS_PER_HOST):
            spec, before = random_spec(rng), compute.report()
            guest = guest_of(as_read(spec), CloudRelease(), pack_cells=packs)
            foreseen = fit_guest(before, guest)
            try:
                fits = compute.claim(spec)
            except exception.CPUPinningInvalid:
                # Nova's fit passed but its own accounting then failed, as when it isolates an emulator thread on a used
                # core.
                break
            fit_counts[fits] += 1
            if isinstance(foreseen, str) == fits or (fits and outline(foreseen) != outline(compute.report())):
                faults.append((seed, fits, isinstance(foreseen, str), len(before.cells), guest))
    assert faults == []
    assert min(fit_counts[True], fit_counts[False]) > HOSTS


def test_a_flavor_alone_gets_the_cells_that_nova_api_gives_it():
    rng = random.Random(0)
    for _ in range(100):
        spec = as_read(random_spec(rng))
        ours = replace(spec, numa_topology=topology_of(replace(spec, numa_topology=NumaTopology())))
        assert guest_of(ours, CloudRelease(), pack_cells=False) == guest_of(spec, CloudRelease(), pack_cells=False)
