"""Damaged files and calls get a clear error and never cause a crash. Set FUZZ_ROUNDS=5000 for a longer run."""

import copy
import json
import os
import random
from pathlib import Path

import pytest

from harness.deployments import request, shard
from harness.machines import numa_host, pool

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "40"))
ETC = Path(__file__).parents[3] / "etc"

RICH = request(
    "vm",
    vcpu=3,
    project="shop",
    labels={"app": "db"},
    host_selector="rack in (a,b),!x",
    host_preferences=[{"selector": "n>1", "weight": 5}],
    tolerations=["k=v:NoSchedule"],
    anti_affinity=[{"selector": {"app": "db"}, "over": "rack"}],
    group={"name": "g", "policy": "soft-affinity", "max_per_host": 9},
    spread=[{"over": "rack", "max_skew": 2, "min_domains": 1}],
    cpu_pools=[pool(2, burst=3, min_mhz={"preferred": 9}), pool(1, "side", "shared")],
    devices=[{"model": "g*", "milli": 100}],
    image={"name": "web:1"},
    flavor={"name": "f", "extra_specs": {"capabilities:a": ">= 1"}},
    priority=1,
    lease=60,
    disruption_budget={"name": "b", "min_available": 1},
)
PARTS = {"devices": [{"model": "gpu", "count": 2}], "huge_pages": [{"size_kb": 2048, "count": 2}]}
FLEET = {
    "hosts": [
        numa_host("h", each=[PARTS, PARTS], labels={"rack": "a"}, taints=["k=v:NoSchedule"], attributes={"a": 1})
    ],
    "aggregates": [shard("default", ["h"], **{"conf:ram_weight_multiplier": "2"})],
    "images": [{"name": "web:1", "size": {"amd64": 9}, "layers": {"amd64": [{"digest": "d", "size": 3}]}}],
    "daemon_sets": [{"name": "d", "resources": {"MEMORY_MB": 1}, "host_selector": "rack"}],
}
CALLS = {
    "schedule": {"request": RICH},
    "schedule_many": {"requests": [RICH]},
    "explain": {"request": RICH},
    "explain_host": {"request": request("a"), "host": "h"},
    "submit": {"requests": [RICH | {"gang": {"name": "j", "size": 1}}]},
    "adopt": {"requests": [request("a", host="h", vcpu=2, cpu_pools=[pool(2, cpuset="1,9")])]},
    "report": {"inventory": FLEET},
    "resize": {"instance": "old", "resources": {"VCPU": 2}, "flavor": {"name": "f"}, "id": "r"},
    "move": {"instance": "old", "host": "h", "resources": {"VCPU": 2}, "lease": 5, "id": "m"},
    "reschedule": {"instance": "old", "id": "x"},
    "remove": {"hosts": ["x"], "aggregates": ["x"], "daemon_sets": ["x"]},
    "cpusets": {"host": "h"},
    "why": {"id": "old"},
    **{name: {"instances": ["x"]} for name in ("release", "confirm", "revert")},
    **{name: {"ids": ["old"]} for name in ("outcome", "cancel")},
    **{name: {"marker": "1", "limit": 5} for name in ("hosts", "allocations", "pending")},
}
ODD_VALUES = [
    None,
    True,
    0,
    -1,
    2**31,
    2**63,
    10**400,
    0.5,
    1e308,
    float("nan"),
    "",
    " ",
    "\0",
    "\ud800",
    "é" * 300,
    "9" * 5000,
]
ODD_VALUES += ["%s {0} ' \" \\", "((", "*", "1-", "²", [], [None], [[]], {}, {"": 1}, {"a": {"b": []}}]
FRAGMENTS = [
    *"\0\t\n\r\"'#$&*,-.:;<=>?@[\\]{|}!%²\ufeff",
    "9" * 5000,
    "1e999",
    "nan",
    "-1",
    "[" * 200,
    "&a [*a]",
    "!!set ",
]

STARTS = "host,bytes,bandwidth_mbps,duration\na,0,80,2.1\na,5000000,80,9.5\nb,7000000,,4\n"
HOSTS = "name,VCPU,VCPU:allocation_ratio,shard,traits,taints,label:rack\na,8,1.5,ssd,X;Y,k:NoSchedule,r\nb,4,,,,,\n"
FILES = {
    "fleet.yaml": ("inventory load", (ETC / "fleet.yaml").read_text()),
    "fleet.json": ("inventory load", json.dumps(FLEET)),
    "fleet.csv": ("inventory load", HOSTS),
    "requests.jsonl": ("explain", json.dumps(RICH)),
    "trace.jsonl": ("simulate --hosts 1", '{"at": 1, "duration": 5.5, "instances": ["a"], "resources": {"VCPU": 1}}'),
    "starts.csv": ("startup fit", STARTS),
    "kube.yaml": ("config import", (ETC / "kube-scheduler.yaml").read_text()),
    # Damage could turn the example's broker from a comment into a setting, and `config check` would connect to it.
    "a.conf": ("config check --config-file", (ETC / "shardsched.conf").read_text().replace("#transport_url =", "#")),
}


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_is_read_or_gives_a_clear_error(run, name):
    (command, text), rng, statuses = FILES[name], random.Random(name), set()
    for _ in range(ROUNDS):
        damaged = text
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(damaged))
            damaged = damaged[:at] + rng.choice(FRAGMENTS) + damaged[at + rng.choice([0, 1, 4]) :]
        Path(name).write_text(damaged)
        ran = run(command, name)
        statuses.add(ran.status)
        assert ran.status in (0, 1) or (ran.status == 2 and name in ran.out + ran.err), (damaged, ran)
        assert "internal_error" not in ran.out
    assert 2 in statuses


@pytest.mark.parametrize("method", CALLS)
def test_a_call_with_an_unexpected_value_is_answered(deploy, caplog, method):
    cloud, rng = deploy(), random.Random(method)
    cloud.client.report(FLEET)
    cloud.client.adopt([request("old", host="h")])
    call = cloud.client._channel.call
    assert "invalid_request" not in str(call(method, CALLS[method]))
    for _ in range(min(3 * ROUNDS, 8 * len(list(places(CALLS[method]))) * ROUNDS // 40)):
        arguments = copy.deepcopy(CALLS[method])
        holder, key = rng.choice(list(places(arguments)))
        holder[key] = rng.choice(ODD_VALUES)
        answer = json.dumps(call(method, arguments), allow_nan=False)
        assert "internal_error" not in answer, (arguments, caplog.text)
        assert "plugin_failed" not in answer, (arguments, caplog.text)
        cloud.client.release(["vm", "a"])
