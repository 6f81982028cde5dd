"""`failover` strands the instances that the scheduler refuses once their hosts have really been removed."""

import random
import shutil
from collections import Counter
from pathlib import Path

import pytest

from harness.deployments import host, request, shard
from harness.machines import numa_host, pool

CONFIG = """
[database]
connection = sqlite:///{ledger}
[filter_scheduler]
random_seed = 1
ram_weight_multiplier = {multiplier}
[router]
routes = ssd
[route:ssd]
flavor = ssd
shard = ssd
fallback = default
"""


def zone(name, hosts):
    return {"name": name, "hosts": list(hosts), "metadata": {"availability_zone": name}}


def load(run, hosts, aggregates=(), **more):
    assert run("inventory load", file=[{"hosts": hosts, "aggregates": list(aggregates), **more}]).status == 0


def random_request(rng, name):
    number = rng.randrange(2)
    rules = [
        *[{}] * 6,
        *[{"flavor": {"name": "ssd"}}] * 2,
        {"zone": f"az{number}"},
        {"cpu_pools": [pool(2)], "resources": {"VCPU": 2}},
        {"group": {"name": f"apart{number}", "policy": "anti-affinity"}},
        {"group": {"name": "racks", "policy": "anti-affinity", "over": "rack"}},
        {"group": {"name": f"together{number}", "policy": "affinity"}, "flavor": {"name": "ssd"}},
        {"group": {"name": "even"}, "spread": [{"over": "rack"}]},
        {"labels": {"app": "db"}, "anti_affinity": [{"selector": "app=db"}]},
        {"labels": {"app": "cache"}, "affinity": [{"selector": "app=db", "over": "rack"}]},
    ]
    resources = {"VCPU": rng.choice([1, 1, 2, 4]), "MEMORY_MB": rng.choice([1024, 2048, 6144])}
    return request(name, resources=resources) | rng.choice(rules)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 22))])
def test_the_same_instances_are_refused_after_really_removing_the_hosts(run, seed):
    rng = random.Random(seed)
    for name in ("shardsched", "removed"):
        Path(f"{name}.conf").write_text(CONFIG.format(ledger=Path(f"{name}.db").absolute(), multiplier=(-1) ** seed))
    hosts = [host(f"h{number}", rng.choice([8, 12]), 16384 + 100 * number) for number in range(6)]
    hosts += [numa_host("m6"), numa_host("m7")]
    hosts = [each | {"labels": {"rack": f"r{number % 3}"}} for number, each in enumerate(hosts)]
    names = [each["name"] for each in hosts]
    domains = {
        "host": {name: [name] for name in names},
        "rack": {f"r{number}": names[number::3] for number in range(3)},
        "zone": {f"az{number}": names[number::2] for number in range(2)},
        "shard": {"ssd": names[:2], "default": names[2:]},
    }
    load(run, hosts, [shard("ssd", names[:2]), *(zone(*pair) for pair in domains["zone"].items())])
    requests = {f"vm-{number:02}": random_request(rng, f"vm-{number:02}") for number in range(rng.choice([25, 45]))}
    run("schedule", file=requests.values())
    allocations = run("allocations -f json").rows

    def really_lose(lost_hosts):
        for suffix in ("", "-wal"):
            Path(f"removed.db{suffix}").unlink(missing_ok=True)
        shutil.copy("shardsched.db", "removed.db")
        lost = [row["instance"] for row in allocations if row["host"] in lost_hosts]
        lost.sort(key=lambda name: (-sum(requests[name]["resources"].values()), name))
        if not lost:
            return 0, set()
        assert run("--config-file removed.conf release", *lost).status == 0
        assert run("--config-file removed.conf host remove", *lost_hosts).status == 0
        decisions = run("--config-file removed.conf schedule -f json", file=[requests[name] for name in lost]).rows
        return len(lost), {name for name, it in zip(lost, decisions, strict=True) if it["status"] != "placed"}

    outcomes = Counter()
    for topology_key, hosts_by_domain in domains.items():
        ran = run("failover -f json --over", topology_key)
        said = {
            row["domain"]: (row["instances"], {it["instance"] for it in row["stranded_instances"]}) for row in ran.rows
        }
        assert said == {domain: really_lose(lost) for domain, lost in hosts_by_domain.items()}
        assert ran.status == any(row["stranded"] for row in ran.rows)
        outcomes.update(
            stranded=sum(row["stranded"] for row in ran.rows), all=sum(row["instances"] for row in ran.rows)
        )
    assert 0 < outcomes["stranded"] < outcomes["all"]
    assert run("allocations -f json").rows == allocations


def test_instances_that_each_fit_alone_are_stranded_together(run):
    load(run, [host("full"), host("other"), host("far", 64)], [zone("az1", ["full", "other"]), zone("az2", ["far"])])
    run("adopt", file=[request(*(f"vm-{number}" for number in range(8)), host="full", zone="az1")])
    run("adopt", file=[request("big", vcpu=6, host="other")])
    ran = run("failover -f json")
    summary = [(row["domain"], row["instances"], row["stranded"], row["ran_out"]) for row in ran.rows]
    assert (ran.status, summary) == (1, [("far", 0, 0, {}), ("full", 8, 6, {"VCPU": 6}), ("other", 1, 0, {})])
    table = run("failover").out
    assert "full           8         6  VCPU (6 instances)" in table
    assert "Losing full strands vm-2 and 5 more: in the shard default, VCPU removed" in table
    assert run("failover other far").status == 0
    [lost_zone] = run("failover -f json --over zone az1").rows
    assert (lost_zone["hosts"], lost_zone["ran_out"]) == (2, {"zone": 8})
    [lost_shard] = run("failover -f json --over shard").rows
    assert lost_shard["ran_out"] == {"hosts": 9}


def test_daemons_need_no_other_host_and_an_isolated_shard_takes_no_other_instance(run):
    agent = {"name": "agent", "resources": {"VCPU": 1}}
    load(run, [host("a"), host("own")], [shard("own", ["own"], **{"shardsched:isolated": "true"})], daemon_sets=[agent])
    assert run("failover").status == 0
    run("schedule", file=[request("vm")])
    assert [(row["instances"], row["stranded"]) for row in run("failover -f json").rows] == [(1, 1), (0, 0)]


def test_an_unknown_label_or_domain_is_an_error_and_hosts_without_the_label_are_named(run):
    load(run, [host("a", labels={"rack": "r1"}), host("b")])
    for arguments, message in (
        ("--over rak", "no host has the label 'rak'; did you mean 'rack'?"),
        ("--over zone", "no host has an aggregate with availability_zone"),
        ("--over rack r11", "no rack is named 'r11'; did you mean 'r1'?"),
        ("--over rack --over shard", "--over takes one value, but got 'rack' and 'shard'"),
    ):
        ran = run(f"failover {arguments}")
        assert (ran.status, ran.out, message in ran.err) == (2, "", True), ran.err
    assert "skipping 1 host without a rack: b" in run("failover --over rack").err
