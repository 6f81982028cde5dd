"""Tests filters, weighers and refusals through the client."""

from collections import Counter

import pytest

from harness.deployments import host, hosts_of, request, shard
from shardsched.api import ErrorCode, Refused
from shardsched.db.schema import host_reports
from shardsched.engine.filters.extra_specs_ops import parse_spec


def funnel(decision):
    assert isinstance(decision, Refused), decision
    return [(step.step, step.left) for step in decision.funnel]


@pytest.mark.parametrize(
    ("value", "spec", "expected"),
    [
        ("8", "= 4", True),
        ("2", "= 4", False),
        ("4.0", "== 4", True),
        ("4", "!= 4", False),
        ("4", "<= 4", True),
        ("fast", ">= 4", False),
        ("4", ">=", False),
        ("abc", "s< abd", True),
        ("4.0", "s== 4", False),
        ("avx2 sse", "<in> avx", True),
        ("avx2 sse", "<all-in> sse aes", False),
        ("nvme", "<or> ssd <or> nvme", True),
        ("<or>", "<or> ssd <or> nvme", False),
        ("> 4", "> 4", True),
        ("", "", True),
    ],
)
def test_extra_spec_operators_match_as_in_nova(value, spec, expected):
    assert parse_spec(spec)(value) is expected


def test_a_refusal_counts_the_hosts_lost_at_each_step(deploy):
    client = deploy().client
    hosts = [host("off", enabled=False), host("plain"), host("a", traits=["FAST"]), host("b", traits=["FAST"])]
    client.report({"hosts": hosts})
    client.schedule(request("first", host="a", resources={"MEMORY_MB": 16000}))
    client.schedule(request("second", host="b", resources={"MEMORY_MB": 14336}))

    refusal = client.schedule(request("big", resources={"VCPU": 1, "MEMORY_MB": 4096}, traits={"required": ["FAST"]}))

    assert funnel(refusal) == [("shard", 4), ("enabled", 3), ("traits", 2), ("MEMORY_MB", 0)]
    assert refusal.error is ErrorCode.NO_VALID_HOST
    assert "none has 4096 MEMORY_MB free; the most is 2048" in refusal.message


@pytest.mark.parametrize(
    ("sent", "hint"),
    [({"resources": {"vcpu": 1}}, "did you mean 'VCPU'?"), ({"zone": "az-1"}, "did you mean 'az1'?")],
)
def test_a_refusal_suggests_what_was_misspelt(deploy, sent, hint):
    client = deploy().client
    zone = {"name": "z", "hosts": ["a"], "metadata": {"availability_zone": "az1"}}
    client.report({"hosts": [host("a")], "aggregates": [zone]})
    assert hint in client.schedule(request("i") | sent).message


def test_overcommit_never_lets_one_instance_exceed_its_host(deploy):
    client = deploy().client
    client.report({"hosts": [{"name": "a", "resources": {"VCPU": {"total": 100, "allocation_ratio": 1.15}}}]})
    assert "the most is 100" in client.schedule(request("huge", vcpu=101)).message
    assert hosts_of(client.schedule(request("i", vcpu=100))) == ["a"]
    assert hosts_of(client.schedule(request("j", vcpu=15))) == ["a"]
    assert funnel(client.schedule(request("k")))[-1] == ("VCPU", 0)


def test_request_constraints_apply_regardless_of_the_enabled_filters(deploy):
    client = deploy(config="[filter_scheduler]\nenabled_filters = AllHostsFilter\n").client
    client.report({"hosts": [host("a"), host("off", enabled=False)]})
    apart = {"name": "g", "policy": "anti-affinity"}
    assert funnel(client.schedule(request("i", "j", group=apart))) == [("shard", 2), ("enabled", 1), ("group", 0)]


def test_a_refused_request_leaves_nothing_counted(deploy):
    cloud = deploy()
    cloud.client.report({"hosts": [host("a", vcpu=2)]})
    refusal, placed = cloud.client.schedule_many([request("i", "j", "k"), request("l", "m")])
    assert "k (instance 3 of 3)" in refusal.message
    assert hosts_of(placed) == ["a", "a"]
    assert set(cloud.placed()) == {"l", "m"}


def test_affinity_skips_the_best_host_if_not_all_instances_fit_there(deploy):
    client = deploy().client
    client.report({"hosts": [host("roomy", vcpu=2, memory=10**6), host("wide", vcpu=3, memory=1)]})
    assert hosts_of(client.schedule(request("i", "j", "k", group={"name": "g", "policy": "affinity"}))) == ["wide"] * 3


def test_each_shard_has_its_own_weighers_and_metadata_changes_them_at_once(deploy):
    client = deploy(config="[router]\nroutes = all\n[route:all]\nshard = s\n").client
    client.report({"hosts": [host("a"), host("b")], "aggregates": [shard("s", "ab")]})
    assert sorted(hosts_of(client.schedule(request("i", "j")))) == ["a", "b"]
    client.report({"aggregates": [shard("s", "ab", **{"conf:cpu_weight_multiplier": -1})]})
    assert len(set(hosts_of(client.schedule(request("k", "l", "m"))))) == 1


def test_capabilities_and_image_properties_read_what_a_host_reports(deploy):
    client = deploy().client
    arm = {"cpu_info": {"cores": 64}, "supported_instances": [["aarch64", "qemu", "hvm"]]}
    x86 = {"cpu_info": {"cores": 8}, "supported_instances": [["x86_64", "qemu", "hvm"]]}
    client.report({"hosts": [host("arm", attributes=arm), host("x86", attributes=x86, labels={"rack": "r1"})]})

    def hosts_for(**fields):
        return [candidate.host for candidate in client.explain(request("i", **fields)).best]

    assert hosts_for(flavor={"extra_specs": {"capabilities:cpu_info:cores": ">= 32"}}) == ["arm"]
    assert hosts_for(flavor={"extra_specs": {"capabilities:rack": "r1"}}) == ["x86"]
    assert hosts_for(image={"properties": {"hw_architecture": "x86_64"}}) == ["x86"]


def first_choices(cloud):
    cloud.client.report({"hosts": [host(f"h{number}") for number in range(4)]})
    return [cloud.client.explain(request(f"i{number}")).best[0].host for number in range(100)]


def test_ties_break_at_random_and_a_seed_repeats_them(deploy):
    def seeded(seed):
        return first_choices(deploy(config=f"[filter_scheduler]\nrandom_seed = {seed}\n"))

    assert seeded(1) == seeded(1) != seeded(2)
    assert min(Counter(seeded(1)).values()) > 10
    assert first_choices(deploy()) != first_choices(deploy())


def test_host_subset_size_picks_among_the_best_few(deploy):
    client = deploy(config="[filter_scheduler]\nhost_subset_size = 2\nrandom_seed = 1\n").client
    client.report({"hosts": [host("best", vcpu=9000), host("next", vcpu=6000), host("worst", vcpu=3000)]})
    decisions = client.schedule_many([request(f"i{number}") for number in range(40)])
    assert {at for decision in decisions for at in hosts_of(decision)} == {"best", "next"}


def test_a_host_that_stops_reporting_takes_nothing_until_it_reports_again(deploy, database_url):
    cloud = deploy(database_url, config="[filter_scheduler]\nmax_report_age = 600\n")
    cloud.client.report({"hosts": [host("quiet", vcpu=64), host("talking")]})
    assert hosts_of(cloud.client.schedule(request("i"))) == ["quiet"]
    cloud.run_sql(host_reports.update().values(reported_at=host_reports.c.reported_at - 601))
    assert funnel(cloud.client.schedule(request("j"))) == [("shard", 2), ("silent", 0)]
    cloud.client.report({"hosts": [host("talking")]})
    assert hosts_of(cloud.client.schedule(request("j"))) == ["talking"]
    assert cloud.client.report({"hosts": [host("quiet", vcpu=64)]}).changed == 0
    assert hosts_of(cloud.client.schedule(request("k"))) == ["quiet"]
    assert cloud.placed()["i"] == "quiet"
