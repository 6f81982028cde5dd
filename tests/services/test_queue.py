"""The queue through real routers and workers, and its notifications."""

import signal

import oslo_messaging
import pytest
from oslo_config import cfg

from harness.deployments import host, hosts_of, request, wait_until
from harness.machines import cpus_in, machine, only, pool, pooled
from harness.monitoring import LISTEN, Site
from harness.queues import member, statuses, ticket_of, victims_of
from harness.stage import routes, to
from shardsched.api import ErrorCode, Refused

CONFIG = f"""{routes(left=None, right=None)}{LISTEN}
[shard:right]
plugins = Preemption
[queue]
initial_backoff = 0.1
max_backoff = 0.4
reserve_after = 0
"""
FLEET = {
    "hosts": [
        host("l", labels={"rack": "r1"}),
        host("r"),
        machine("wide", cores=48, each=[{}, {"devices": [{"model": "a100", "count": 1}]}]),
    ],
    "aggregates": [
        {"name": "left", "hosts": ["l"], "metadata": {"shard": "left"}},
        {"name": "right", "hosts": ["r", "wide"], "metadata": {"shard": "right"}},
    ],
}


class Listener:
    """A consumer of notifications, made of oslo.messaging alone."""

    def __init__(self, url):
        conf = cfg.ConfigOpts()
        conf([], default_config_files=[])
        self.heard = []
        self._transport = oslo_messaging.get_notification_transport(conf, url=url)
        targets = [oslo_messaging.Target(exchange="nova", topic="notifications")]
        self._server = oslo_messaging.get_notification_listener(self._transport, targets, [self], executor="threading")
        self._server.start()

    def info(self, _context, _publisher, event, payload, _metadata):
        self.heard.append((event, payload))

    def wait_for(self, event, instance):
        def told():
            return [ticket for each, ticket in self.heard if each == event and instance in ticket["instances"]]

        return wait_until(told, f"{event} of {instance}")[0]

    def close(self):
        self._server.stop()
        self._server.wait()
        self._transport.cleanup()


@pytest.fixture(scope="module")
def running(make_stage):
    with make_stage(CONFIG, FLEET) as stage:
        stage.listener = Listener(stage.transport_url)
        stage.callback(stage.listener.close)
        yield stage


@pytest.fixture
def stage(running):
    running.reset(left=1, right=1)
    yield running
    running.client.cancel([ticket.id for ticket in running.client.pending()])
    running.client.release(list(running.placed()))


def refused(stage, name):
    return wait_until(lambda: (ticket := ticket_of(stage, name)).attempts and ticket, f"an attempt at {name}")


def test_a_request_waits_for_room_and_everything_tells_of_it(stage):
    client, site = stage.client, Site(stage, *stage.running("router"))
    client.schedule(to("left", "blocker", vcpu=8))
    evenly = {"group": {"name": "web"}, "spread": [{"over": "rack"}]}
    client.submit([to("left", "<b>vm", **evenly), to("left", "never", vcpu=9)])
    assert refused(stage, "<b>vm").error is refused(stage, "never").error is ErrorCode.NO_VALID_HOST
    wait_until(lambda: site.scrape().total("queue_requests", status="waiting") == 2, "fresh metrics")
    page = site.fetch("/").text
    assert [text in page for text in ("2 waiting", "&lt;b&gt;vm", "<b>vm")] == [True, True, False]

    client.release(["blocker"])
    told = stage.listener.wait_for("request.placed", "<b>vm")
    assert (told["placements"][0]["host"], hosts_of(ticket_of(stage, "<b>vm"))) == ("l", ["l"])
    assert client.why("<b>vm")[-1].ticket.wait_seconds == told["wait_seconds"] > 0
    wait_until(lambda: site.scrape().total("queue_wait_seconds_sum") >= told["wait_seconds"], "the wait to be counted")
    # Nothing that could help it has happened.
    assert [(each.status, each.attempts) for each in client.cancel(["never"])] == [("cancelled", 1)]
    stage.listener.wait_for("request.cancelled", "never")


def test_a_gang_over_two_shards_preempts_pinned_cpus_and_a_device(stage):
    client, on_wide = stage.client, {"flavor": {"name": "right"}, "devices": [{"model": "a100"}]}
    client.schedule(pooled("low", pool(90, near_devices="required"), **on_wide))
    client.submit([member("head", "job", 2, flavor={"name": "left"}, priority=9)])
    client.submit([pooled("trainer", pool(80, near_devices="required"), gang={"name": "job", "size": 2}, **on_wide)])
    assert [each["instance"] for each in stage.listener.wait_for("preemption.announced", "head")["victims"]] == ["low"]
    assert isinstance(client.schedule(to("left", "thief", vcpu=8)), Refused)
    assert list(stage.placed()) == ["low"]
    client.release(["low"])
    stage.listener.wait_for("request.placed", "trainer")
    assert stage.placed() == {"head": "l", "trainer": "wide"}
    assert len(cpus_in(only(ticket_of(stage, "trainer")).cpusets["app"])) == 80


def test_victims_are_told_when_they_may_stay(stage):
    stage.client.schedule(request("tenant", vcpu=8, host="r"))
    stage.client.submit([request("urgent", host="r", priority=9)])
    stage.listener.wait_for("preemption.announced", "urgent")
    assert victims_of(stage.client.cancel(["urgent"])[0]) == []
    assert stage.listener.wait_for("preemption.withdrawn", "urgent")["victims"][0]["instance"] == "tenant"


def test_gangs_time_out_and_holds_expire_by_themselves(stage):
    stage.reload(f"{CONFIG}gang_timeout = 0.2\npreemption_hold = 0.2\n")
    stage.client.schedule(request("stubborn", vcpu=8, host="r"))
    stage.client.submit([member("lonely", "pair", 2), request("hopeful", host="r", priority=9)])
    assert "only 1 of the 2" in stage.listener.wait_for("request.timed_out", "lonely")["message"]
    stage.listener.wait_for("preemption.expired", "hopeful")
    assert ticket_of(stage, "hopeful").held == ()


def test_a_gang_is_placed_only_when_all_its_binds_have_ended(stage):
    gate = stage.gate("bound-2", "bind")
    members = {"bound-1": "left", "bound-2": "right"}
    stage.client.submit([member(n, "bound", 2, flavor={"name": at}, profile="binding") for n, at in members.items()])
    stage.held_at(gate)
    stage.client.submit([to("right", "meanwhile")])
    stage.listener.wait_for("request.placed", "meanwhile")
    assert (statuses(stage, *members), list(stage.placed())) == (["waiting"] * 2, ["meanwhile"])
    stage.open_gates()
    stage.listener.wait_for("request.placed", "bound-1")
    assert stage.placed().keys() == {"meanwhile", *members}


def test_a_stuck_shard_delays_no_other_and_another_router_takes_over(stage):
    gate = stage.gate("stuck")
    stage.client.submit([to("left", "stuck")])
    stage.held_at(gate)
    stage.client.submit([to("left", "behind"), to("right", "elsewhere")])
    stage.listener.wait_for("request.placed", "elsewhere")
    [router] = stage.running("router")
    router.send_signal(signal.SIGKILL)
    router.wait()
    stage.reset(left=1, right=1)
    stage.listener.wait_for("request.placed", "behind")
    assert stage.placed().keys() == {"stuck", "behind", "elsewhere"}
