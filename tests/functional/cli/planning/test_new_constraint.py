"""A new constraint that counts other instances works everywhere, with no change outside its class and the registry."""

import pytest

from harness.deployments import host, request
from shardsched.constraints.instances.domain_rules import DomainAntiAffinity
from shardsched.constraints.registry import CONSTRAINTS, ConstraintRegistry
from shardsched.model.labels.dependencies import Dependency
from shardsched.model.labels.matching import instances_matching
from shardsched.model.labels.topology_counts import term_of
from shardsched.model.requests.request import Affinity

AVOIDS_DB = {"project": "shop", "hints": {"avoid": "app=db"}}


class Avoid(DomainAntiAffinity):
    """Keeps an instance off the hosts of the instances that its hint `avoid` selects."""

    name = "avoid"

    def applies(self, request):
        return "avoid" in request.hints

    def dependencies(self, request):
        yield Dependency(is_required=True, spans_shards=False, term=self._term(request))

    def find_matches(self, counts, request, group):
        return [instances_matching(counts, request, self._term(request))]

    def _term(self, request):
        return term_of(request, Affinity(request.hints["avoid"]))


@pytest.fixture
def cloud(run, monkeypatch):
    """Two hosts of 8 CPUs, of which `a` has the instance that must be avoided."""
    eligibility = [each for each in CONSTRAINTS._all if each in CONSTRAINTS._eligibility]
    extended = ConstraintRegistry(eligibility, [*CONSTRAINTS._all[len(eligibility) :], Avoid()], CONSTRAINTS.weighers)
    for name, value in vars(extended).items():
        monkeypatch.setattr(CONSTRAINTS, name, value)
    run("inventory load", file=[{"hosts": [host("a"), host("b")]}])
    assert run("schedule", file=[request("db", host="a", project="shop", labels={"app": "db"})]).status == 0
    return run


def test_scheduling_and_capacity_agree(cloud):
    assert cloud("capacity -f json", file=[request("web", vcpu=2, **AVOIDS_DB)]).rows[0]["fits"] == 4
    decisions = cloud("schedule -f json", file=[request(f"web-{n}", vcpu=2, **AVOIDS_DB) for n in range(5)]).rows
    assert [row["status"] for row in decisions] == ["placed"] * 4 + ["refused"]


def test_failover_strands_the_instance(cloud):
    cloud("schedule", file=[request("web", **AVOIDS_DB)])
    assert [row["stranded"] for row in cloud("failover -f json b").rows] == [1]


def test_packing_leaves_the_instance_where_it_is(cloud):
    cloud("schedule", file=[request("web", **AVOIDS_DB)])
    assert cloud("rebalance -f json").rows == []
