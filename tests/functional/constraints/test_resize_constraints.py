"""Changes go through the rules and plugins that a new instance does, and are refused in a mirror."""

import pytest

from harness.deployments import host, hosts_of, request
from shardsched.api import ErrorCode, InvalidInput, Placed, Refused
from shardsched.cli import wiring
from shardsched.db.ledger import Ledger
from shardsched.engine.plugins.extension_points import Reject
from shardsched.model import plugins

RACKS = {"hosts": [host(name, labels={"rack": name[0]}) for name in ("a1", "a2", "b1", "c1")]}


@pytest.fixture
def cloud(deploy):
    cloud = deploy()
    cloud.client.report(RACKS)
    return cloud


@pytest.mark.parametrize(
    "apart",
    [
        {"group": {"name": "g", "policy": "anti-affinity", "over": "rack"}},
        {"labels": {"app": "db"}, "anti_affinity": [{"selector": {"app": "db"}, "over": "rack"}]},
        {"labels": {"app": "db"}, "spread": [{"selector": {"app": "db"}, "over": "rack"}]},
    ],
)
def test_anti_affinity_excludes_other_instances_but_not_the_moving_one(cloud, apart):
    client = cloud.client
    client.schedule_many([request("x", host="a1", **apart), request("y", host="b1", **apart)])
    assert isinstance(client.resize("x", {"VCPU": 2}), Placed)
    assert isinstance(client.move("x", host="b1"), Refused)
    assert hosts_of(client.move("x", host="a2")) == ["a2"]
    assert cloud.findings() == ()
    client.confirm(["x"])
    assert hosts_of(client.reschedule("x")) in (["a1"], ["c1"])
    assert cloud.findings() == ()


def test_a_group_with_affinity_to_a_rack_moves_within_it_or_alone(cloud):
    client, together = cloud.client, {"group": {"name": "g", "policy": "affinity", "over": "rack"}}
    client.schedule(request("x", host="b1", **together))
    client.move("x", host="a1")
    assert "the group is moving" in client.schedule(request("y", **together)).message
    assert cloud.findings() == ()
    client.confirm(["x"])
    assert isinstance(client.schedule(request("y", **together)), Placed)
    assert hosts_of(client.move("x")) == ["a2"]
    assert isinstance(client.schedule(request("z", **together)), Placed)
    assert cloud.findings() == ()


def test_a_change_counts_only_once_its_permits_allow_it(monkeypatch, deploy, database_url):
    seen = []

    class Gate:
        def __init__(self, rules):
            pass

        def permit(self, binding):
            rows = [(each.host, each.resources["VCPU"]) for each in cloud.ledger.allocations().items]
            seen.append((rows, sum(row.used["VCPU"] for row in cloud.ledger.hosts().items)))
            return Reject("not today") if binding.request.id == "bad" else None

    monkeypatch.setitem(plugins.installed(plugins.PLUGINS).classes, "Gate", Gate)
    cloud = deploy(database_url, config="[filter_scheduler]\nplugins = Gate\n")
    client = cloud.client
    client.report({"hosts": [host("a"), host("b")]})
    client.adopt([request("vm", vcpu=2, host="a")])
    for change in (client.move, client.reschedule, lambda name, id: client.resize(name, {"VCPU": 3}, id=id)):  # noqa: A006
        assert "not today" in change("vm", id="bad").message
    assert hosts_of(client.resize("vm", {"VCPU": 3})) == ["a"]
    assert seen == [([("a", 2)], used) for used in (4, 4, 3, 3)]
    assert hosts_of(client.reschedule("vm", id="once")) == hosts_of(client.reschedule("vm", id="once")) == ["b"]
    assert hosts_of(client.move("vm")) == ["a"]
    assert [(each.host, each.state) for each in client.allocations()] == [("b", "placed"), ("a", "target")]
    assert hosts_of(client.confirm(["vm"])[0]) == ["a"]
    assert (cloud.placed(), cloud.findings()) == ({"vm": "a"}, ())


def test_nova_mode_refuses_each_change_by_name(deploy, monkeypatch):
    monkeypatch.setattr(wiring, "Ledger", lambda database, nova_mode: Ledger(database, nova_mode=True))
    client = deploy(audited=False).client
    answers = {
        "resize": client.resize("x", {"VCPU": 1}),
        "move": client.move("x"),
        "reschedule": client.reschedule("x"),
    }
    for name, answer in answers.items():
        assert (answer.error, answer.message.startswith(f"`{name}` is refused in Nova")) == (
            ErrorCode.INVALID_REQUEST,
            True,
        )
    for name in ("confirm", "revert", "submit", "cancel", "outcome"):
        with pytest.raises(InvalidInput, match=f"`{name}` is refused in Nova mode"):
            getattr(client, name)(["x"])


def test_a_resize_ignores_affinity_to_instances_that_are_gone(cloud):
    client, near = cloud.client, {"affinity": [{"selector": "app=db"}]}
    client.schedule_many([request("db", labels={"app": "db"}), request("web", **near)])
    client.release(["db"])
    assert isinstance(client.resize("web", {"VCPU": 2}), Placed)
    assert "affinity" in client.move("web").message
