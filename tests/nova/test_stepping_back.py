"""A router takes Nova's requests only while it can answer them, and says so in its status."""

import contextlib
import signal
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from nova import baserpc, context

from stack.clients import eventually
from stack.fleet import Aggregate, Host, uuid_of
from stack.placement_proxy import PlacementProxy
from stack.rpc import SchedulerClient, request_spec
from stack.schedulers import consumers, stock_scheduler
from stack.shardsched_service import Shardsched

HOSTS = [Host("plain1"), Host("plain2", "cell2"), Host("licensed1")]
# The host has the name of a shard, so the queue `scheduler.licensed` is also that shard's topic.
SETTINGS = {
    "DEFAULT": {"host": "licensed"},
    "router": {"step_back_after": 1, "routes": "licensed"},
    "route:licensed": {"flavor": "licensed", "shard": "licensed"},
    "status": {"listen": "127.0.0.1:0"},
}


@pytest.fixture(scope="module")
def running(fleet):
    fleet.seed(HOSTS, [Aggregate("licensed", ["licensed1"], {"shard": "licensed"})])
    with PlacementProxy(fleet.placement.url) as relay, stock_scheduler(fleet), SchedulerClient(fleet) as client:
        settings = SETTINGS | {"placement": {"endpoint": relay.url, "endpoint_override": relay.url}}
        with Shardsched(fleet, settings=settings) as ours:
            yield SimpleNamespace(fleet=fleet, relay=relay, ours=ours, client=client, site=ours.status_client())


@pytest.fixture
def nova(running):
    wait_for_state(running, "serving")
    yield running
    running.relay.reset()
    wait_for_state(running, "serving")
    eventually(lambda: running.site.fetch("/readyz").text == "ok\n")
    eventually(lambda: who_answers(running) == "shardsched")


def wait_for_state(nova, state):
    eventually(lambda: nova.site.scrape().matching("router_state", state=state))


def wait_until_only_stock_listens(nova):
    wait_for_state(nova, "stepped_back")
    assert consumers(nova.fleet.transport_url, "scheduler") == 1


def who_answers(nova, **fields):
    """Boot a server. Only shardsched reaches Placement through the proxy."""
    spec = request_spec(**fields)
    nova.client.select(spec)
    nova.fleet.placement.release(spec.instance_uuid)
    return "shardsched" if spec.instance_uuid in repr(nova.relay.calls) else "stock"


def not_ready_because(nova):
    reply = nova.site.fetch("/readyz")
    assert reply.status == 503
    return reply.text


def ping_the_host():
    client = baserpc.BaseAPI("scheduler").client.prepare(server="licensed", timeout=60)
    return client.call(context.get_admin_context(), "ping", arg="probe")


@contextlib.contextmanager
def frozen(nova, title):
    parent = psutil.Process(nova.ours.pid)
    [child] = [child for child in parent.children() if title in " ".join(child.cmdline())]
    child.suspend()
    try:
        yield
    finally:
        child.resume()


@contextlib.contextmanager
def changed(nova, database, change, undo):
    with nova.fleet.connect(database) as connection:
        connection.exec_driver_sql(change)
    try:
        yield
    finally:
        with nova.fleet.connect(database) as connection:
            connection.exec_driver_sql(undo)


def unreadable(nova, cell):
    return changed(nova, cell, "RENAME TABLE compute_nodes TO hidden", "RENAME TABLE hidden TO compute_nodes")


def test_a_ready_router_gets_every_request_and_reports_the_cloud(nova):
    assert {who_answers(nova) for _ in range(4)} == {"shardsched"}
    assert [ping_the_host() for _ in range(4)] == [{"service": "scheduler", "arg": "probe"}] * 4
    scrape = nova.site.scrape()
    assert [scrape.total(name) for name in ("ready", "placement_up", "cell_up")] == [1, 1, 2]
    assert 0 < scrape.total("mirror_age_seconds") < 60
    assert scrape.matching("cell_up")[0].labels == {"cell": uuid_of("cell1"), "name": "cell1"}
    alerts = (Path(__file__).parents[2] / "etc/alerts.yaml").read_text()
    assert all(f"shardsched_{name}" in alerts for name in ("placement_up", "cell_up", "mirror_age_seconds"))
    status = nova.ours.rows("status")[0]["nova"]
    assert (status["placement_up"], status["mirror_stale"]) == (True, False)
    assert status["cells"] == [
        {"uuid": uuid_of(it), "name": it, "up": True, "error": None} for it in ("cell1", "cell2")
    ]


def test_without_placement_the_router_leaves_only_the_shared_queue(nova):
    nova.relay.is_down = True
    wait_until_only_stock_listens(nova)
    assert who_answers(nova) == "stock"
    assert ping_the_host()["service"] == "scheduler"
    assert "Placement did not answer" in not_ready_because(nova)
    assert nova.site.fetch("/healthz").status == 200
    assert nova.site.scrape().total("placement_up") == 0
    done = eventually(lambda: nova.ours.run("status"), lambda done: "stepped_back" in done.stdout)
    assert "Placement: down" in done.stdout
    assert "Leaving the topic scheduler to other schedulers: Placement did not answer" in nova.ours.log.read_text()


def test_with_a_stale_mirror_the_router_steps_back(nova):
    with frozen(nova, "nova sync"):
        wait_until_only_stock_listens(nova)
        assert who_answers(nova) == "stock"
        assert "the mirror of Nova's databases is stale" in not_ready_because(nova)


def test_the_router_steps_back_only_when_no_cell_is_readable(nova):
    with unreadable(nova, "cell2"):
        eventually(lambda: nova.site.scrape().total("cell_up", cell=uuid_of("cell2")) == 0)
        assert who_answers(nova) == "shardsched"
        note = "ok, but requests that need the cell cell2 fail, because its database cannot be read\n"
        assert eventually(lambda: nova.site.fetch("/readyz"), lambda reply: reply.text == note).status == 200
        assert nova.site.scrape().matching("router_state", state="serving")
        with unreadable(nova, "cell1"):
            wait_until_only_stock_listens(nova)
            assert not_ready_because(nova) == "no cell's database can be read (cell1, cell2)\n"


def test_with_a_workerless_shard_the_router_listens_behind_nova_scheduler(nova):
    with frozen(nova, "of licensed"):
        wait_for_state(nova, "last_resort")
        eventually(lambda: who_answers(nova) == "stock")
        assert who_answers(nova, flavor="licensed") == "stock"
        assert consumers(nova.fleet.transport_url, "scheduler") == 2
        assert not_ready_because(nova) == "no worker serves licensed\n"


def test_the_router_stays_if_nova_scheduler_would_not_keep_an_isolated_shard_apart(nova):
    key = "'shardsched:isolated'"
    isolate = f"INSERT INTO aggregate_metadata (aggregate_id, `key`, value) VALUES (1, {key}, 'true')"
    with changed(nova, "api", isolate, f"DELETE FROM aggregate_metadata WHERE `key` = {key}"):
        eventually(lambda: "shardsched:isolated" in nova.ours.ledger_text())
        with frozen(nova, "nova sync"):
            wait_for_state(nova, "protecting_isolation")
            assert {who_answers(nova) for _ in range(4)} == {"shardsched"}


def test_a_router_does_not_start_serving_where_no_route_leads_to_a_host(nova):
    settings = {"router": {"routes": "all"}, "route:all": {"shard": "typo"}, "status": SETTINGS["status"]}
    second = Shardsched(nova.fleet, settings=settings | {"DEFAULT": {"host": "second"}}, db_sync=False)
    process = second.spawn()
    try:
        cause = "no route leads to a host; the hosts are in default, licensed, so add a route to one of these shards"
        process.wait_until(lambda: cause in second.log.read_text())
        site = second.status_client()
        assert cause in site.fetch("/readyz").text
        assert consumers(nova.fleet.transport_url, "scheduler") == 2
        assert consumers(nova.fleet.transport_url, "scheduler.second") == 1

        second.conf.write_text(second.conf.read_text().replace("typo", "default"))
        psutil.Process(process.pid).send_signal(signal.SIGHUP)
        process.wait_until(lambda: consumers(nova.fleet.transport_url, "scheduler") == 3)
    finally:
        second.stop()
