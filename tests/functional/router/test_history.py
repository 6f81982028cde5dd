import base64
import logging
import zlib

import pytest
import sqlalchemy as sa

from harness.deployments import host, hosts_of, request, shard, wait_until
from shardsched.api import InvalidInput
from shardsched.cli.main import main
from shardsched.db import schema

ROUTES = "[router]\nroutes = ssd\n[route:ssd]\nflavor = ssd.*\nshard = ssd\nfallback = default\n"
FLEET = {
    "hosts": [host("s", 2), host("tiny", 1), host("a", 8, 1024), host("b", 16, 4096), host("c", 32, 3072)],
    "aggregates": [shard("ssd", ["s"])],
}
SSD = {"name": "ssd.small"}


def with_fleet(cloud):
    cloud.client.report(FLEET)
    return cloud


def stored(cloud, column):
    engine = sa.create_engine(cloud.database_url, poolclass=sa.NullPool)
    with engine.connect() as connection:
        return connection.scalars(sa.select(column)).all()


def test_why_shows_the_scores_that_explain_gave_before_the_placement(deploy, database_url):
    client = with_fleet(deploy(database_url, config=ROUTES)).client
    sent = request("vm é%_", vcpu=4, id="req-1", flavor=SSD, project="shop")
    foreseen = client.explain(sent)
    decision = client.schedule(sent)

    [record] = client.why("vm é%_")

    assert client.why("req-1") == [record]
    assert (record.decision, record.project, record.flavor) == (decision, "shop", "ssd.small")
    assert (record.route, record.route_reason, record.shards) == ("ssd", "flavor matches ssd.*", ("ssd", "default"))
    assert 0 < record.seconds < 50
    refused, placed = record.visits
    assert (refused.shard, refused.error, refused.funnel[-1].left) == ("ssd", "no_valid_host", 0)
    assert refused.message == foreseen.others[0].message
    assert (placed.shard, placed.error, placed.attempts, placed.resends) == ("default", None, 1, 0)
    [choice] = record.choices
    best, *rest = foreseen.best
    assert (choice.host, choice.score, choice.shares) == (best.host, best.score, best.shares)
    assert (choice.passed, choice.hosts) == (3, 4)
    assert [(each.host, each.score) for each in choice.runners_up] == [(c.host, pytest.approx(c.score)) for c in rest]
    assert client.why("vm") == []


def test_each_instance_has_its_own_scores_and_runners_up_need_no_alternates(deploy):
    client = with_fleet(deploy(config="[scheduler]\nmax_attempts = 1\n")).client
    decision = client.schedule(request("x", "y", vcpu=2, group={"name": "g", "policy": "anti-affinity"}))
    [record] = client.why("y")
    assert [(each.instance, each.passed) for each in record.choices] == [("x", 3), ("y", 2)]
    assert [each.host for each in record.choices] == hosts_of(decision)
    assert [each.host for each in record.choices[1].runners_up] == ["a"]


def test_every_decision_for_an_instance_is_listed_in_order(deploy):
    client = with_fleet(deploy()).client
    sent = [request("x", vcpu=99), request("x"), request("x"), request("x", vcpu=2)]
    decisions = [client.schedule(each) for each in sent]
    records = client.why("x")
    assert [record.decision for record in records] == decisions
    assert [record.visits[0].error for record in records] == ["no_valid_host", None, None, "conflict"]
    assert [len(record.choices) for record in records] == [0, 1, 0, 0]


def test_the_history_keeps_only_the_latest_entries(deploy, database_url):
    cloud = with_fleet(deploy(database_url, config="[router]\nhistory_size = 50\n"))
    for start in range(0, 300, 60):
        cloud.client.schedule_many([request(f"vm-{number}", vcpu=99) for number in range(start, start + 60)])
    assert cloud.client.why("vm-299")
    assert cloud.client.why("vm-250")
    assert not cloud.client.why("vm-230")
    assert 50 <= sum(stored(cloud, schema.history.c.instances)) <= 60


def test_with_the_history_off_nothing_is_stored(deploy, capsys):
    cloud = with_fleet(deploy(config="[router]\nhistory_size = 0\n"))
    cloud.client.schedule(request("x"))
    assert main(cloud.arguments("why", "x")) == 1
    assert "is placed" in (error := capsys.readouterr().err)
    assert "the history is disabled" in error
    assert stored(cloud, schema.history.c.id) == []


def test_hints_and_properties_are_not_stored(deploy):
    cloud = with_fleet(deploy())
    secret = {"token": "hunter2"}
    cloud.client.schedule(request("web-1", hints=secret, image={"properties": secret}))
    [packed] = wait_until(lambda: stored(cloud, schema.history.c.entries), "the history to be written")
    kept = zlib.decompress(base64.b64decode(packed))
    assert b"web-1" in kept
    assert b"hunter2" not in kept


@pytest.mark.parametrize("name", ["", 7, None, "a\0b", "x" * 256])
def test_a_bad_id_is_refused(deploy, name):
    with pytest.raises(InvalidInput, match="id"):
        deploy().client.why(name)


def test_the_command_needs_no_router(deploy, capsys, transport_url):
    cloud = with_fleet(deploy(config=ROUTES))
    [chosen] = hosts_of(cloud.client.schedule(request("[bold]x", vcpu=4, id="req-1", flavor=SSD)))
    cloud.configure(f"[DEFAULT]\ntransport_url = {transport_url}\n")

    assert main(cloud.arguments("why", "req-1")) == 0
    output = capsys.readouterr().out
    for part in ("ssd: flavor matches", "none left", f"[bold]x went to {chosen}; 3 of 4 hosts", "RAMWeigher", " ms"):
        assert part in output
    assert main(cloud.arguments("why", "req-1", "--format", "json")) == 0
    assert capsys.readouterr().out.startswith('{"request_id":"req-1"')
    assert main(cloud.arguments("why", "other")) == 1
    assert "'other' matches no instance or request" in capsys.readouterr().err


def test_router_and_worker_both_log_a_request_with_its_id(deploy, caplog):
    client = with_fleet(deploy()).client
    caplog.set_level(logging.DEBUG, "shardsched")
    for name, vcpu in (("req-placed", 1), ("req-refused", 99)):
        caplog.clear()
        client.schedule(request(f"vm-{vcpu}", vcpu=vcpu, id=name))
        assert {record.name.split(".")[1] for record in caplog.records} == {"router", "shards"}
        assert all(name in record.getMessage() for record in caplog.records)
