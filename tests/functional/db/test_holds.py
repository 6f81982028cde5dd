"""Tests holds outside Nova mode, where confirming a hold places its instance."""

import contextlib

import msgspec
import pytest
import sqlalchemy as sa

from harness.deployments import host, hosts_of, request
from shardsched.api import ErrorCode, Refused
from shardsched.db import schema
from shardsched.model.hosts.fleet import NodeUsage
from shardsched.model.numa.assignment import Assignment, NumaUsage
from shardsched.model.numa.guest import Guest, GuestCell
from shardsched.model.requests.overrides import Overrides
from shardsched.model.requests.request import Request
from shardsched.router.router import Router
from shardsched.shards.audit import audit
from shardsched.shards.local import LocalWorkers


@pytest.fixture
def cloud(deploy, database_url):
    cloud = deploy(database_url)
    cloud.client.report({"hosts": [host("a", vcpu=2), host("b", vcpu=2)]})
    settings = cloud.loaded.settings
    workers = cloud.enter_context(contextlib.closing(LocalWorkers(cloud.ledger, settings)))
    router = cloud.enter_context(contextlib.closing(Router(settings.router, cloud.ledger, workers)))
    cloud.hold = lambda sent: router.schedule([sent])[0]
    return cloud


def held(name, *instances, on, vcpu=2):
    return Request(instances, {"VCPU": vcpu}, name, host=on, overrides=Overrides(claim_mode="hold"))


def used(cloud):
    return {row.name: row.used["VCPU"] for row in cloud.ledger.hosts().items}


def test_a_move_takes_both_hosts_until_it_is_confirmed(cloud):
    cloud.client.schedule(request("vm", vcpu=2, host="a"))
    move = held("move", "vm", on="b")
    assert hosts_of(cloud.hold(move)) == hosts_of(cloud.hold(move)) == ["b"]
    assert (used(cloud), cloud.ledger.hosts_of(["vm"])) == ({"a": 2, "b": 2}, {"vm": "a"})
    assert isinstance(cloud.client.schedule(request("other")), Refused)
    assert cloud.ledger.holds.confirm([move]) == cloud.ledger.holds.confirm([move]) == [True]
    assert (used(cloud), cloud.placed()) == ({"a": 0, "b": 2}, {"vm": "b"})
    assert hosts_of(cloud.hold(move)) == ["b"]
    assert cloud.client.schedule(request("vm")).error is ErrorCode.CONFLICT
    cloud.ledger.holds.drop([move])
    assert used(cloud) == {"a": 0, "b": 2}


def test_the_audit_describes_a_guest_in_words_and_as_a_fault_only_if_its_record_is_wrong(cloud):
    def store(statement, value):
        with sa.create_engine(cloud.loaded.settings.database.url, poolclass=sa.NullPool).begin() as connection:
            connection.execute(statement(msgspec.json.encode(value).decode()))
        return audit(cloud.ledger, cloud.loaded.settings.rules).findings

    cloud.hold(held("boot", "vm", on="a"))
    assignment = Assignment(guest=msgspec.json.encode(Guest((GuestCell(512, dedicated_cpus=2),))).decode())
    fault, notice = store(lambda text: schema.claims.update().values(assignment=text), assignment)
    assert (fault.level, notice.level) == ("fault", "notice")
    assert fault.message.endswith("have 1 of the guest (1 NUMA cell, 2 dedicated CPUs, 512 MB of memory)")
    assert notice.message.endswith("until its nova-compute reports the server; no action is needed")
    usage = NodeUsage({"VCPU": 2}, 1, numa=NumaUsage().plus(assignment))
    update = schema.nodes.update().where(schema.nodes.c.host == "a")
    assert store(lambda text: update.values(usage=text), usage) == (notice,)


def test_a_release_frees_holds_too_and_they_cannot_be_confirmed_after_it(cloud):
    cloud.client.schedule(request("vm", host="a"))
    cloud.hold(move := held("move", "vm", on="b"))
    cloud.client.release(["vm"])
    assert cloud.ledger.holds.confirm([move]) == [False]
    assert cloud.hold(move).error is ErrorCode.CONFLICT
    assert used(cloud) == {"a": 0, "b": 0}


def test_a_hold_that_nobody_confirms_expires(cloud):
    cloud.hold(held("forgotten", "x", "y", on="a", vcpu=1))
    cloud.hold(held("current", "z", on="b"))
    with sa.create_engine(cloud.database_url, poolclass=sa.NullPool).begin() as connection:
        connection.execute(sa.text("UPDATE claims SET expires_at = 1 WHERE request_id = 'forgotten'"))
    cloud.ledger.expire(record_history=False)
    assert used(cloud) == {"a": 0, "b": 2}
