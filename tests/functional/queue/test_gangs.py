"""Gangs, with no broker."""

from harness.deployments import host, hosts_of, request
from harness.queues import GPU, member, pass_time, statuses, submit, ticket_of
from shardsched.api import ErrorCode
from shardsched.db.schema import tickets


def test_a_gang_claims_nothing_until_all_of_it_fits_in_every_shard(make, database_url):
    cloud = make(database_url=database_url)
    [head] = submit(cloud, member("head", "job", 3, vcpu=2))
    assert (head.status, "1 of 3" in head.message) == ("gathering", True)
    cloud.client.schedule(request("blocker", **GPU))
    submit(cloud, member("store", "job", 3, vcpu=7), member("trainer", "job", 3, vcpu=8, **GPU))
    assert (statuses(cloud, "head", "store", "trainer"), list(cloud.placed())) == (["waiting"] * 3, ["blocker"])
    assert "trainer" in ticket_of(cloud, "head").message
    cloud.client.release(["blocker"])
    placed = cloud.client.outcome(["head", "store", "trainer"])
    assert [each.shard for each in placed] == ["default", "default", "gpu"]
    assert cloud.placed() == {each.instances[0]: hosts_of(each)[0] for each in placed}


def test_interleaved_gangs_do_not_block_each_other(make):
    cloud = make()
    for name in ("x-1", "y-1", "y-2", "x-2"):
        submit(cloud, member(name, name[0], 2, vcpu=8))
    assert sorted(cloud.placed()) == ["y-1", "y-2"]
    cloud.client.release(["y-1"])
    assert statuses(cloud, "x-1", "x-2") == ["waiting"] * 2
    cloud.client.release(["y-2"])
    assert statuses(cloud, "x-1", "x-2") == ["placed"] * 2


def test_an_incomplete_gang_times_out_and_its_name_can_be_used_again(make, database_url):
    cloud = make(database_url=database_url)
    submit(cloud, member("one", "job", 2))
    pass_time(cloud, 301)
    late = ticket_of(cloud, "one")
    assert (late.status, "only 1 of 2" in late.message, cloud.placed()) == ("timed_out", True, {})
    assert [each.status for each in submit(cloud, member("one", "job", 2), member("two", "job", 2))] == ["placed"] * 2


def test_a_gang_that_loses_a_member_becomes_incomplete_again(make):
    cloud = make()
    submit(cloud, member("fits", "job", 2), member("huge", "job", 2, vcpu=9))
    cloud.client.cancel(["huge"])
    assert (statuses(cloud, "fits"), cloud.placed()) == (["gathering"], {})
    submit(cloud, member("smaller", "job", 2))
    assert sorted(cloud.placed()) == ["fits", "smaller"]


def test_members_must_agree_and_cannot_be_scheduled_alone(make):
    cloud = make()
    members = [member(name, "job", size, vcpu=9) for name, size in (("a", 2), ("b", 3), ("c", 2), ("d", 2))]
    submitted = cloud.client.submit([*members, member("e", "job", 2, project="another")])
    assert [each.error for each in submitted] == [None, ErrorCode.CONFLICT, None, ErrorCode.CONFLICT, None]
    assert "use `submit`" in cloud.client.schedule(member("f", "other", 2)).message


def test_a_gang_is_admitted_against_its_quota_as_a_whole(make, database_url):
    cloud = make("[quota:shop]\nlimits = VCPU:6\n", database_url)
    cloud.client.schedule(request("old", project="shop"))
    gang = submit(cloud, *(member(n, "job", 2, vcpu=3, project="shop", **at) for n, at in (("x", {}), ("y", GPU))))
    assert ([each.error for each in gang], list(cloud.placed())) == ([ErrorCode.OVER_QUOTA] * 2, ["old"])
    cloud.client.release(["old"])
    assert statuses(cloud, "x", "y") == ["placed"] * 2


def test_members_that_fit_in_only_one_way_are_placed(make):
    cloud = make(fleet={"hosts": [host("large", vcpu=8, memory=99999), host("small", vcpu=2)]})
    gang = submit(cloud, member("little", "job", 2, vcpu=2), member("big", "job", 2, vcpu=8))
    assert [hosts_of(each) for each in gang] == [["small"], ["large"]]


def test_a_member_falls_back_without_the_others(make):
    cloud = make()
    gang = submit(cloud, *(member(name, "job", 3, vcpu=8, flavor={"name": "spill"}) for name in "xyz"))
    assert sorted(hosts_of(each)[0] for each in gang) == ["a", "b", "g"]


def test_group_policies_apply_between_a_gangs_members(make):
    cloud = make()
    cloud.client.schedule_many([request("on-a", vcpu=1, host="a"), request("on-b", vcpu=3, host="b")])
    together = {"group": {"name": "near", "policy": "affinity"}}
    gang = submit(cloud, member("x", "near", 2, vcpu=3, **together), member("y", "near", 2, vcpu=4, **together))
    assert [hosts_of(each) for each in gang] == [["a"], ["a"]]
    split = {"group": {"name": "split", "policy": "affinity"}}
    gang = submit(cloud, member("p", "split", 2, **split), member("q", "split", 2, **split, **GPU))
    assert [each.status for each in gang] == ["waiting"] * 2


def test_the_audit_notices_a_gang_that_is_partly_placed(deploy):
    cloud = deploy(audited=False)
    cloud.client.report({"hosts": [host("a")]})
    submit(cloud, member("x", "job", 2, id="req-x"), member("y", "job", 2))
    cloud.run_sql(tickets.update().where(tickets.c.request_id == "req-x").values(status="waiting", finished_at=None))
    assert {(each.level, each.check) for each in cloud.findings()} == {("fault", "gang")}


def test_a_member_may_arrive_before_the_one_that_it_has_affinity_to(make):
    near, far = (
        member("near", "job", 2, affinity=[{"selector": "app=db"}]),
        member("db", "job", 2, labels={"app": "db"}),
    )
    first, second = submit(make(), near, far)
    assert hosts_of(first) == hosts_of(second)
