"""Routes, fallbacks and the order of a call's requests."""

import random
from collections import Counter

import pytest

from harness.deployments import host, hosts_of, request, shard
from shardsched.api import ErrorCode


def cloud_with(deploy, routes, vcpu=2, shards=("a", "b", "c")):
    """A shard of one host for each name, and one more host in the default shard."""
    sections = "".join(f"[route:{name}]\n{body}\n" for name, body in routes.items())
    cloud = deploy(config=f"[router]\nroutes = {', '.join(routes)}\n{sections}")
    hosts = [host(name, vcpu=vcpu) for name in (*shards, "default")]
    cloud.client.report({"hosts": hosts, "aggregates": [shard(name, [name]) for name in shards]})
    return cloud


@pytest.mark.parametrize(
    ("key", "matching", "other"),
    [
        ("flavor = ssd.*, io.?", {"flavor": {"name": "io.1"}}, {"flavor": {"name": "SSD.small"}}),
        ("project = shop", {"project": "shop"}, {"project": "shop2"}),
        ("zone = az*", {"zone": "az1"}, {}),
        ("image = win*", {"image": {"name": "windows"}}, {"image": {"name": "darwin"}}),
        ("traits = HW_*", {"traits": {"required": ["HW_X"]}}, {"traits": {"forbidden": ["HW_X"]}}),
        ("resources = VGPU", {"resources": {"VGPU": 1}}, {"resources": {"VGPU": 0, "VCPU": 1}}),
        ("extra_specs = hw:*=ded*", {"flavor": {"extra_specs": {"hw:cpu": "dedicated"}}}, {}),
        ("image_properties = os=a", {"image": {"properties": {"os": "a"}}}, {"image": {"properties": {"os": "b"}}}),
        ("hints = tier=gold", {"hints": {"tier": ["tin", "gold"]}}, {"hints": {"gold": "tier"}}),
        ("project = p\nzone = z", {"project": "p", "zone": "z"}, {"project": "p"}),
    ],
)
def test_each_route_key_matches_its_request_field(deploy, key, matching, other):
    client = cloud_with(deploy, {"r": f"{key}\nshard = a"}).client
    assert client.schedule(request("i") | matching).shard == "a"
    assert client.schedule(request("j") | other).shard == "default"


def test_the_first_route_that_matches_wins_unless_a_host_is_named(deploy):
    client = cloud_with(deploy, {"one": "project = p\nshard = a", "two": "shard = b"}).client
    sent = [request("i", project="p"), request("j"), request("k", project="p", host="c"), request("l", host="x")]
    decisions = client.schedule_many(sent)
    assert [decision.shard for decision in decisions] == ["a", "b", "c", "b"]
    assert decisions[3].funnel[-1].step == "host"


def test_equal_shards_share_the_work_and_fill_before_the_fallback(deploy):
    client = cloud_with(deploy, {"r": "shard = a, b\nfallback = c"}, vcpu=4).client
    assert Counter(client.schedule(request(name)).shard for name in "ij") == {"a": 1, "b": 1}
    assert Counter(each.shard for each in client.schedule_many([request(name) for name in "klmn"])) == {"a": 2, "b": 2}
    decisions = client.schedule_many([request(name) for name in "opqrstu"])
    assert sorted(decision.shard for decision in decisions[:2]) == ["a", "b"]
    assert [hosts_of(decision) for decision in decisions[2:6]] == [["c"]] * 4
    assert all(f"shard {name}" in decisions[6].message for name in "abc")


def test_a_request_is_never_split_and_its_repeat_finds_it_in_the_fallback(deploy):
    client = cloud_with(deploy, {"r": "shard = a\nfallback = b"}).client
    assert client.schedule(request("i", "j", "k")).error is ErrorCode.NO_VALID_HOST
    client.schedule(request("filler"))
    placed = client.schedule(request("i", "j"))
    client.release(["filler"])
    assert placed.shard == "b"
    assert client.schedule(request("i", "j")) == placed


def test_groups_span_shards(deploy):
    client = cloud_with(deploy, {"r": "project = p\nflavor = x\nshard = a, b"}, vcpu=8).client
    routed = {"project": "p", "flavor": {"name": "x"}}
    for policy in ("affinity", "soft-affinity"):
        group = {"name": policy, "policy": policy}
        for first in "ab":
            client.schedule(request("first", host=first, group=group, **routed))
            assert {client.schedule(request(name, group=group, **routed)).shard for name in "ij"} == {first}
            client.release(["first", "i", "j"])
    group = {"name": "g", "policy": "affinity"}
    client.schedule(request("first", host="c", group=group, project="p"))
    assert "the group is elsewhere, in shard c" in client.schedule(request("i", group=group, **routed)).message


@pytest.mark.parametrize("seed", range(5))
def test_a_calls_requests_are_decided_as_if_one_by_one(deploy, seed):
    routes = {"one": "flavor = x\nshard = a\nfallback = b, default", "two": "flavor = y\nshard = b\nfallback = a"}
    rng = random.Random(seed)
    groups = [None, None, {"name": "g", "policy": "affinity"}, {"name": "h", "policy": "anti-affinity"}]
    sent = [
        request(
            f"i{rng.randrange(30)}",
            id=f"r{number}",
            vcpu=rng.choice([1, 2, 3]),
            flavor={"name": rng.choice("xyz")},
            group=rng.choice(groups),
        )
        for number in range(40)
    ]
    together, apart = (cloud_with(deploy, routes, vcpu=10).client for _ in range(2))

    def summary(decision):
        return getattr(decision, "error", None) or hosts_of(decision)

    assert list(map(summary, together.schedule_many(sent))) == [summary(apart.schedule(each)) for each in sent]


def test_explain_shows_the_route_and_each_weighers_share_and_claims_nothing(deploy):
    cloud = cloud_with(deploy, {"r": "flavor = x*\nshard = a\nfallback = default"})
    cloud.client.report({"hosts": [host("big", vcpu=8, memory=8192), host("default", vcpu=4)]})

    explained = cloud.client.explain(request("i", vcpu=4, flavor={"name": "xl"}))

    assert (explained.route, explained.shards, explained.shard) == ("r", ("a", "default"), "default")
    assert [(other.shard, other.funnel[-1].step) for other in explained.others] == [("a", "VCPU")]
    shares = {best.host: {part.weigher: part.share for part in best.shares if part.share} for best in explained.best}
    assert shares == {"big": {"CPUWeigher": 1, "RAMWeigher": 0.5}, "default": {"CPUWeigher": 0.5, "RAMWeigher": 1}}
    assert explained.tied == 2
    assert cloud.placed() == {}


@pytest.mark.parametrize(
    "rule",
    [
        {"affinity": [{"selector": "app=db", "over": "rack"}]},
        {"anti_affinity": [{"selector": "app=db", "over": "rack"}]},
        {"spread": [{"selector": "app=db", "over": "rack", "max_skew": 1}], "labels": {"app": "db"}},
    ],
    ids=["affinity", "anti_affinity", "spread"],
)
def test_a_later_request_counts_an_earlier_one_of_the_same_call_in_another_shard(deploy, rule):
    # Without its rule, the later request prefers the rack that the rule forbids.
    allowed = "b-r1" if "affinity" in rule else "b-r2"
    cloud = deploy(config="[router]\nroutes = b\n[route:b]\nflavor = b\nshard = b\n")
    in_b = [host(name, vcpu=8 if name == allowed else 64, labels={"rack": name[2:]}) for name in ("b-r1", "b-r2")]
    hosts = [host("default-r1", vcpu=1000, labels={"rack": "r1"}), *in_b]
    cloud.client.report({"hosts": hosts, "aggregates": [shard("b", ["b-r1", "b-r2"])]})
    # The fillers make the later request's shard start first, and the earlier request's shard finish last.
    fillers = [request("first", vcpu=0, flavor={"name": "b"}), *(request(f"filler-{n}") for n in range(500))]
    earlier, later = request("db", labels={"app": "db"}), request("later", flavor={"name": "b"}, **rule)
    *_, first, second = cloud.client.schedule_many([*fillers, earlier, later])
    assert (hosts_of(first), hosts_of(second)) == (["default-r1"], [allowed])
