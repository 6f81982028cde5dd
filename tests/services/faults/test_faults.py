"""A short version of bench/reliability/faults.py."""

import pytest

from harness import callers, faults
from harness.deployments import request


@pytest.mark.timeout(400)
@pytest.mark.slow
def test_the_ledger_matches_the_callers_record_after_every_kind_of_fault(deploy, own_broker, own_mariadb):
    cloud = deploy(own_mariadb.new_database(), own_broker.new_vhost(), faults.CONFIG)
    result = faults.run(cloud, own_broker, own_mariadb, 1500, faults.BRIEF_PLAN, seed=1)
    assert result.violations == []
    assert sum(result.outcomes[kind] for kind in ("placed", "refused", "failed", "submitted")) == 1500
    wanted = {"placed", "refused", "released", "repeated", "placed from the queue", "gangs placed", "cancelled"}
    assert wanted <= result.outcomes.keys()


def test_the_check_notices_a_lost_placement_and_a_stray_claim(deploy):
    cloud = deploy(config=faults.CONFIG)
    cloud.client.report(callers.fleet_for(1000))
    caller, allowance = callers.Caller("a", cloud.client, seed=1), callers.RequestBudget()
    allowance.grant(30, final=True)
    caller.run(allowance)
    assert callers.violations([caller], cloud) == []

    lost, at = next(iter(caller.placed_requests[0][1].items()))
    cloud.client.release([lost])
    cloud.client.schedule(request("stray", id="nobody"))
    found = callers.violations([caller], cloud)
    assert f"{lost} was answered with {at}, and the ledger has None" in found
    assert "stray of nobody is left claimed" in found
