"""Advisors that are asked about only the best nodes, or once for each instance, as Nova's out-of-tree classes are."""

import pytest

from harness.deployments import host, hosts_of, request
from shardsched.api import Refused
from shardsched.engine import Plugin
from shardsched.engine.plugins.questions import AdviceScope, AdvisorAnswer, Rejection


@pytest.fixture
def advised(using):
    """Deploys 300 more hosts, of which h0 is the best. The advisor passes a node if `passes(number, earlier)`."""

    def deploy(passes, *, is_per_instance=False):
        asked = []

        class Picky(Plugin):
            def advice_scope(self, request):
                return AdviceScope(["Picky"], needs_all_nodes=False, is_per_instance=is_per_instance)

            def answer(self, question):
                answer, earlier = AdvisorAnswer(), [int(node.host[1:]) for node in question.earlier]
                for node in question.nodes:
                    if len(answer.passed) == question.wanted:
                        break
                    asked.append(node.host)
                    if node.host.startswith("h") and passes(int(node.host[1:]), earlier):
                        answer.passed.append(node)
                    else:
                        answer.rejected.append(Rejection(node, "Picky"))
                return answer

            def check(self):
                pass

            def close(self):
                pass

        cloud = using(Picky)
        hosts = [host(f"h{n}", memory=10**6 - 1000 * n, labels={"rack": f"r{n // 10}"}) for n in range(300)]
        cloud.client.report({"hosts": hosts})
        return cloud.client, asked

    return deploy


def test_only_the_best_hosts_are_asked_about_and_the_alternates_pass(advised):
    client, asked = advised(lambda number, _: number % 2)
    [placement] = client.schedule(request("vm", profile="slow")).placements
    assert (placement.host, *placement.alternates) == ("h1", "h3", "h5")
    assert len(asked) < 50


def test_a_refusal_and_an_explanation_ask_about_every_host(advised):
    client, asked = advised(lambda number, _: number >= 100)
    refused = client.schedule(request("vm", profile="slow", exclude=[f"h{n}" for n in range(100, 300)]))
    assert isinstance(refused, Refused)
    assert len(asked) == len(set(asked)) == 102
    explanation = client.explain(request("vm", profile="slow"))
    assert (explanation.funnel[-1].step, explanation.funnel[-1].left, explanation.best[0].host) == (
        "Picky",
        200,
        "h100",
    )


def test_each_instance_and_the_alternates_are_judged_by_the_earlier_instances(advised):
    client, _ = advised(lambda number, earlier: all(number // 50 != it // 50 for it in earlier), is_per_instance=True)
    placed = client.schedule(request("1", "2", "3", profile="slow"))
    assert hosts_of(placed) == ["h0", "h50", "h100"]
    assert {placement.alternates for placement in placed.placements} == {("h150", "h151")}


def test_affinity_tries_other_domains_until_the_advisor_passes_all_instances(advised):
    client, _ = advised(lambda number, earlier: not earlier or earlier[0] >= 40, is_per_instance=True)
    group = {"name": "g", "policy": "affinity", "over": "rack"}
    assert {name[:2] for name in hosts_of(client.schedule(request("1", "2", profile="slow", group=group)))} == {"h4"}
