"""`plan` calculates how many hosts a large request needs, so its number of trials does not grow with the request."""

import pytest

from harness.deployments import host, request
from shardsched.api.validation.requests import parse_request
from shardsched.planning.capacity.fleet_plan import PlanInput, plan_fleet
from shardsched.planning.sandbox import snapshot_of


@pytest.mark.parametrize(
    ("fields", "added"),
    [
        ({}, [35]),
        ({"host_selector": "disk=ssd"}, [37]),
        ({"group": {"name": "g", "policy": "anti-affinity", "max_per_host": 3}}, [97]),
        ({"vcpu": 9}, []),
    ],
)
def test_a_large_request_takes_few_trials(deploy, fields, added):
    cloud, trials = deploy(), []
    cloud.client.report({"hosts": [host("a", labels={"disk": "ssd"}), host("b"), host("c")]})
    large = parse_request(request(*(f"vm-{number}" for number in range(300)), **fields))
    with snapshot_of(cloud.ledger) as snapshot:
        plan, _ = plan_fleet(snapshot, cloud.loaded.settings, PlanInput([large], max_emptied=0), trials.append)
    assert ([addition.count for addition in plan.add], len(plan.unplaced)) == (added, 0 if added else 1)
    assert len(trials) <= 7
