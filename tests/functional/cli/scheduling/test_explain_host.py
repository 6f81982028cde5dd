import random

import pytest

from harness.deployments import host, request, shard
from shardsched.model.errors import ErrorCode

pytestmark = pytest.mark.usefixtures("fleet")
DEMANDING = request("db", vcpu=6, traits={"required": ["CUSTOM_A"]}, zone="az1", host_selector="rack=r2")


def failed_rules(result):
    [[node]] = (row["nodes"] for row in result.rows)
    return {each["rule"]: each["reason"] for each in node["failed_rules"]}


def test_every_rule_that_a_host_fails_is_listed_with_its_values(run):
    run("host disable small")
    result = run("explain --host small --format json", file=[DEMANDING])
    assert result.status == 1
    assert failed_rules(result) == {
        "enabled": "it is disabled; `shardsched host enable` enables it",
        "zone": "it is in no zone, and the request needs 'az1'",
        "traits": "it lacks the trait CUSTOM_A",
        "host_selector": "it has rack=r1, which does not match 'rack=r2'",
        "VCPU": "it lets one instance take at most 4, and the request needs 6",
    }
    table = run("explain --host small", file=[DEMANDING]).out
    assert "Host small in shard default: fails 5 rules" in table
    assert "traits         it lacks the trait CUSTOM_A" in table


def test_a_host_that_passes_shows_how_it_ranks(run):
    result = run("explain --host small", file=[request("web")])
    assert result.status == 0
    assert "Host small in shard default: passes every rule, and its score ranks number 2 there" in result.out
    assert [line.split()[0] for line in result.out.splitlines()[-4:-1]] == ["HOST", "large", "small"]


def test_the_route_is_one_of_the_rules(run):
    result = run("explain --host ssd-1 --format json")
    assert (result.status, result.rows[0]["fits"]) == (1, True)
    assert failed_rules(result) == {
        "route": "it is in the shard ssd, and the request goes to default (no route matches)"
    }
    assert "Trying a request for 1 VCPU" in result.err

    fallback = run("explain --host large", file=[request("web", flavor={"name": "ssd.small"})])
    assert "Note that it is in the shard default, and ssd is tried first and can take the request." in fallback.out


def test_bad_arguments_are_named(run):
    result = run("explain --host smal")
    assert (result.status, "no host is named 'smal'; did you mean 'small'?" in result.out) == (2, True)
    for arguments, cause in (((), "explain needs a FILE"), (("--host", ""), "--host")):
        result = run("explain", *arguments)
        assert (result.status, cause in result.err) == (2, True)


def test_a_funnel_says_why_each_step_removed_hosts(run):
    wanted = [request("db", traits={"required": ["CUSTOM_A"]})]
    assert run("explain --format json", file=wanted).rows[0]["reasons"] == {"traits": "none has the trait CUSTOM_A"}
    assert "traits  none has the trait CUSTOM_A" in run("explain", file=wanted).out


def test_a_host_is_judged_for_the_first_of_several_instances(run):
    result = run("explain --host large", file=[{"instances": ["a", "b", "c"], "resources": {"VCPU": 8}}])
    assert result.status == 1
    assert "Host large in shard default: passes every rule for the first of the 3 instances" in result.out


def test_a_quota_is_one_of_the_rules(deploy):
    cloud = deploy(config="[quota:lab]\nlimits = VCPU:1\n")
    cloud.client.report({"hosts": [host("a")]})
    [node] = cloud.client.explain_host(request("vm", vcpu=2, project="lab"), "a").nodes
    assert ([each.rule for each in node.failed_rules], node.rank) == (["quota"], None)
    assert cloud.client.explain_host(request("vm"), 7).error is ErrorCode.INVALID_REQUEST


def test_a_host_fails_no_rule_exactly_when_it_can_be_scheduled_on(deploy):
    rng, cloud = random.Random(1), deploy()
    names = [f"h{number}" for number in range(6)]

    def random_host(name):
        fields = {"traits": rng.sample(["CUSTOM_A", "CUSTOM_B"], rng.randint(0, 2)), "enabled": rng.random() < 0.9}
        return host(name, rng.choice([4, 8, 16]), labels={"rack": rng.choice("xy")}, **fields)

    zone = shard("default", names[:4], availability_zone="az1")
    cloud.client.report({"hosts": [*map(random_host, names)], "aggregates": [zone]})
    choices = {
        "traits": [{"required": ["CUSTOM_A"]}, {"forbidden": ["CUSTOM_B"]}],
        "zone": ["az1"],
        "host_selector": ["rack=x", "rack!=x"],
        "group": [{"name": "apart", "policy": "anti-affinity"}, {"name": "together", "policy": "affinity"}],
    }
    outcomes = []
    for number in range(60):
        fields = {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.3}
        name, wanted = rng.choice(names), request(f"vm-{number}", vcpu=rng.randint(1, 3), **fields)
        [node] = cloud.client.explain_host(wanted, name).nodes
        outcomes.append(hasattr(cloud.client.schedule(wanted | {"host": name}), "placements"))
        assert outcomes[-1] == (not node.failed_rules) == (node.rank is not None), (wanted, node)
    assert 10 < sum(outcomes) < 50
