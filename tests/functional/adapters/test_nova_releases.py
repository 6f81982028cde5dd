"""A request is scheduled by the rules of the cloud's own release. The differential test checks those rules on Nova."""

import pytest

from shardsched.adapters.nova.objects.request_spec import read_spec
from shardsched.adapters.nova.releases import RELEASES, CloudRelease
from shardsched.adapters.nova.request_spec.cloud import CloudOverview
from shardsched.adapters.nova.request_spec.translation import translate
from shardsched.conf import loading, rules
from shardsched.conf.opts.service import DEFAULT_OPTS
from shardsched.conf.settings import NovaRequestSettings
from shardsched.engine.filters.multi_tenancy import AggregateMultiTenancyIsolation
from shardsched.engine.numa.guest.fit import fit_guest
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts.fleet import Node, NodeUsage, ShardDelta
from shardsched.model.numa.guest import HostCell, HostNumaReport, PagePool

TPM = {"hw:tpm_version": "2.0"}
STATELESS = {"hw_firmware_type": "uefi", "hw_firmware_stateless": True}


class Cloud:
    def __init__(self, releases, oldest_compute_version):
        self._overview = CloudOverview(
            release=CloudRelease.among(releases), oldest_compute_version=oldest_compute_version
        )

    def overview(self):
        return self._overview


def request_on(releases, extra_specs=None, *, oldest_compute_version=74, **fields):
    spec = read_spec({"flavor": {"vcpus": 1, "memory_mb": 1024, "extra_specs": extra_specs}, **fields})
    cloud = Cloud(releases, oldest_compute_version)
    return translate(spec, ["vm"], request_id="req", cloud=cloud, settings=NovaRequestSettings()).request


@pytest.mark.parametrize(
    ("trait", "first", "extra_specs", "properties"),
    [
        ("COMPUTE_SECURITY_TPM_2_0", 29, TPM, {}),
        ("COMPUTE_SECURITY_TPM_TIS", 30, TPM, {}),
        ("COMPUTE_SECURITY_STATELESS_FIRMWARE", 30, {}, STATELESS),
        ("COMPUTE_SOUND_MODEL_VIRTIO", 32, {"hw:sound_model": "virtio"}, {}),
        ("HW_CPU_X86_AMD_SEV", 32, {"hw:mem_encryption": "true"}, {}),
        ("COMPUTE_SECURITY_TPM_SECRET_SECURITY_USER", 33, TPM, {}),
        ("OWNER_NOVA", 34, {}, {}),
    ],
)
def test_a_trait_is_required_from_the_release_whose_scheduler_requires_it(trait, first, extra_specs, properties):
    def is_required(*releases):
        return trait in request_on(releases, extra_specs, image={"properties": properties}).traits.required

    assert [number for number in range(29, 35) if is_required(number)] == list(range(first, 35))
    assert is_required(29, 34) == (first == 29)


def test_the_owner_trait_waits_for_the_last_old_compute():
    assert "OWNER_NOVA" not in request_on([34], oldest_compute_version=72).traits.required


def test_tenant_keys_are_read_as_the_release_reads_them_and_both_ways_if_it_is_uncertain():
    metadata = {
        "open": {},
        "only_a_suffix": {"filter_tenant_id2": frozenset({"theirs"})},
        "ours_by_a_suffix": {"filter_tenant_id": frozenset({"theirs"}), "filter_tenant_id2": frozenset({"ours"})},
    }
    hosts = HostTable()
    nodes = tuple(Node(number, name, {}, metadata=keys) for number, (name, keys) in enumerate(metadata.items()))
    hosts.apply(ShardDelta(nodes, {node.id: NodeUsage() for node in nodes}))
    isolation = AggregateMultiTenancyIsolation(rules.resolve(loading.load([]).settings.rules, "default", ()).rules)

    def passing(*releases):
        mask = isolation.passes(hosts, request_on(releases, project_id="ours"))
        return {node.host for node, passes in zip(hosts.nodes, mask, strict=True) if passes}

    assert passing(29) == {"open", "only_a_suffix"}
    assert passing(30) == {"open", "ours_by_a_suffix"}
    assert passing(29, 30) == {"open"}


@pytest.mark.parametrize(("memory_used", "free_pages", "fits_on"), [(0, 0, [29]), (2048, 262_144, [30])])
def test_a_pinned_guest_needs_free_memory_on_29_and_free_pages_from_30(memory_used, free_pages, fits_on):
    pages = (PagePool(4, 524_288, free_pages),)
    report = HostNumaReport((HostCell(0, 2048, dedicated_cpus=1, cores=(1,), memory_used=memory_used, pages=pages),))
    topology = {"cells": [{"memory": 1024, "pcpuset": [0], "cpu_policy": "dedicated"}]}
    guests = {number: request_on([number], numa_topology=topology).overrides.guest for number in (29, 30)}
    assert [number for number, guest in guests.items() if not isinstance(fit_guest(report, guest), str)] == fits_on


def test_the_option_accepts_exactly_the_known_releases():
    accepted = DEFAULT_OPTS["nova_release"].type
    assert list(range(accepted.min, accepted.max + 1)) == [release.number for release in RELEASES]
