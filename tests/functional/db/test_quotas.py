"""Quotas, through the client and on each database."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from harness.deployments import host, hosts_of, request, shard
from shardsched.api import ErrorCode, InvalidInput, Placed, Refused
from shardsched.api.validation.requests import parse_request
from shardsched.cli.wiring import build_database, open_scheduler
from shardsched.db.claims import quotas

ROUTES = "[router]\nroutes = ssd\n[route:ssd]\nflavor = ssd\nshard = ssd\nfallback = default\n"
QUOTA = "[quota:Shop]\nlimits = VCPU:10, MEMORY_MB:1000\n"
FLEET = {"hosts": [host("a", 64), host("s", 64)], "aggregates": [shard("ssd", ["s"])]}
SSD = {"flavor": {"name": "ssd"}}


def shop(*instances, **fields):
    return request(*instances, project="Shop", **fields)


@pytest.fixture
def cloud(deploy, database_url):
    cloud = deploy(database_url, config=ROUTES + QUOTA)
    cloud.client.report(FLEET)
    return cloud


def test_a_quota_holds_across_shards_until_something_is_released(cloud):
    schedule = cloud.client.schedule
    assert hosts_of(schedule(shop("x", "y", vcpu=3))) == ["a", "a"]
    refusal = schedule(shop("z", vcpu=5, **SSD))
    assert (type(refusal), refusal.error, refusal.shard) == (Refused, ErrorCode.OVER_QUOTA, "ssd")
    assert refusal.message == "the project 'Shop' holds 6 VCPU of its quota of 10, and this needs 5 more"
    assert not cloud.client.explain(shop("z", vcpu=5)).fits
    assert [visit.error for visit in cloud.client.why("z")[0].visits] == [ErrorCode.OVER_QUOTA]
    assert hosts_of(schedule(shop("z", vcpu=4, **SSD))) == hosts_of(schedule(shop("z", vcpu=4, **SSD))) == ["s"]
    assert isinstance(schedule(request("other", vcpu=20, project="shop")), Placed)
    cloud.client.release(["x"])
    assert schedule(shop("v", "w", vcpu=2)).error is ErrorCode.OVER_QUOTA
    assert isinstance(schedule(shop("v", vcpu=3)), Placed)


def test_a_calls_requests_use_the_quota_in_order(cloud):
    sizes = [1, 1, 1, 6, 5, 1, 1]
    sent = [shop(f"vm-{at}", vcpu=size, **(SSD if at == 4 else {})) for at, size in enumerate(sizes)]
    placed = [isinstance(decision, Placed) for decision in cloud.client.schedule_many(sent)]
    assert placed == [True, True, True, True, False, True, False]


def test_racing_schedulers_fill_a_quota_exactly(cloud):
    with ExitStack() as stack, ThreadPoolExecutor(8) as callers:
        clients = [stack.enter_context(open_scheduler(cloud.loaded)) for _ in range(4)]
        sent = [(clients[at % 4], shop(f"vm-{at}", **(SSD if at % 3 else {}))) for at in range(32)]
        decisions = list(callers.map(lambda pair: pair[0].schedule(pair[1]), sent))
    assert len(cloud.placed()) == 10
    assert [each.error for each in decisions if not isinstance(each, Placed)] == [ErrorCode.OVER_QUOTA] * 22


def test_a_new_quota_counts_what_is_already_there(deploy, database_url):
    cloud = deploy(database_url)
    cloud.client.report(FLEET)
    cloud.client.schedule(shop("old", vcpu=8))
    cloud.client.adopt([shop("adopted", vcpu=4, host="s")])
    cloud.configure(QUOTA)
    with open_scheduler(cloud.loaded) as client:
        assert "holds 12 VCPU" in client.schedule(shop("new")).message
        assert isinstance(client.schedule(shop("new", resources={"MEMORY_MB": 5})), Placed)
    [notice] = cloud.findings()
    assert (notice.level, notice.check, notice.subject) == ("notice", "quota", "Shop")


def test_several_requests_can_be_checked_against_a_quota_together(cloud):
    members = [parse_request(shop(name, vcpu=4)) for name in "xyz"]
    limits = cloud.loaded.settings.router.quotas
    with closing(build_database(cloud.loaded.settings)) as database:
        assert database.write(lambda connection: quotas.find_excess(connection, limits, members[:2])) is None
        assert "needs 12 more" in database.write(lambda connection: quotas.find_excess(connection, limits, members))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("limits = VCPU=4", "expected CLASS:AMOUNT"),
        ("limits = VCPU:-1", "expected CLASS:AMOUNT"),
        ("limits = MEMORY_MB:4G", "expected CLASS:AMOUNT"),
        ("limits = VCPU:1, VCPU:2", "listed twice"),
        ("limit = VCPU:1", "did you mean 'limits'"),
        ("", "has no limits"),
    ],
)
def test_a_bad_quota_gives_a_clear_error(deploy, text, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        deploy(config=f"[quota:shop]\n{text}\n")
