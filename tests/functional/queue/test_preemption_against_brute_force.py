"""Compares the victims that the queue names with a search of every set of victims, on small generated fleets."""

from collections import Counter

import pytest

from harness.preemption_cases import LIMITED_PROJECT, MAX_INSTANCES, QUOTA, Case
from harness.queues import PREEMPTING, statuses, submit
from shardsched.api import Placed

CONFIG = f"""{PREEMPTING}
random_seed = 1
enabled_filters = NumInstancesFilter
max_instances_per_host = {MAX_INSTANCES}
[quota:{LIMITED_PROJECT}]
limits = VCPU:{QUOTA}
"""


def check(cloud, case):
    """Run the case through the queue, and return what kind of outcome it had."""
    cloud.client.report({"hosts": case.hosts})
    assert all(isinstance(decision, Placed) for decision in cloud.client.adopt(case.running))
    tickets, best = submit(cloud, *case.gang), case.best_victims()
    victims = {victim.instance for ticket in tickets for victim in ticket.victims}
    if best is None:
        assert ({ticket.status for ticket in tickets}, victims) == ({"waiting"}, set())
        return "cut off" if "cut off" in tickets[0].message else "impossible"
    if not best:
        assert ({ticket.status for ticket in tickets}, victims) == ({"placed"}, set())
        return "fits"
    assert victims, (best, tickets[0].message)
    assert "would make room" not in tickets[0].message
    assert case.is_allowed(victims)
    assert case.top_priority(victims) == case.top_priority(best), (best, victims)
    assert [unit for unit in case.units() if unit <= victims and case.fits_without(victims - unit)] == [], victims
    assert case.fits_without(victims)
    cloud.client.release(sorted(victims))
    assert set(statuses(cloud, *(ticket.id for ticket in tickets))) == {"placed"}
    return "preempts"


def clear(cloud, case):
    cloud.client.cancel([sent["instances"][0] for sent in case.gang])
    cloud.client.release(list(cloud.placed()))
    cloud.client.remove([listed["name"] for listed in case.hosts])


@pytest.mark.parametrize(
    "seeds",
    [range(100), pytest.param(range(100, 1500), marks=[pytest.mark.slow, pytest.mark.timeout(1800)])],
    ids=["quick", "long"],
)
def test_victims_are_found_whenever_some_would_do_and_none_is_needless(deploy, seeds):
    cloud, outcomes = deploy(config=CONFIG), Counter()
    for seed in seeds:
        case = Case(seed)
        try:
            outcomes[check(cloud, case)] += 1
        except AssertionError as error:
            error.add_note(f"The seed is {seed}: {case.hosts=} {case.running=} {case.gang=}")
            raise
        clear(cloud, case)
    assert min(outcomes["preempts"], outcomes["impossible"]) > len(seeds) / 5, outcomes
    assert outcomes["cut off"] <= len(seeds) / 100, outcomes
