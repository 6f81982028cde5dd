"""The queue through real routers and workers, and its notifications."""

import signal
import time

import oslo_messaging
import pytest
from oslo_config import cfg

from harness.deployments import host, hosts_of, request, wait_until
from harness.machines import cpus_in, numa_host, only_placement, pool, pool_request
from harness.monitoring import LISTEN, StatusClient
from harness.pausable import flavor_request, routes
from harness.queues import member, statuses, ticket_of, victims_of
from shardsched.api import ErrorCode, Refused
from shardsched.db.claims.provisional import PROVISIONAL_SECONDS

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
        numa_host("wide", cores=48, each=[{}, {"devices": [{"model": "a100", "count": 1}]}]),
    ],
    "aggregates": [
        {"name": "left", "hosts": ["l"], "metadata": {"shard": "left"}},
        {"name": "right", "hosts": ["r", "wide"], "metadata": {"shard": "right"}},
    ],
}


class Listener:
    """A plain oslo.messaging consumer of notifications."""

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
        def received_for():
            return [ticket for each, ticket in self.heard if each == event and instance in ticket["instances"]]

        return wait_until(received_for, f"{event} of {instance}")[0]

    def close(self):
        self._server.stop()
        self._server.wait()
        self._transport.cleanup()


@pytest.fixture(scope="module")
def running(make_deployment):
    with make_deployment(CONFIG, FLEET) as deployment:
        deployment.listener = Listener(deployment.transport_url)
        deployment.callback(deployment.listener.close)
        yield deployment


@pytest.fixture
def deployment(running):
    running.reset(left=1, right=1)
    yield running
    running.client.cancel([ticket.id for ticket in running.client.pending()])
    running.client.release(list(running.placed()))


def refused(deployment, name):
    return wait_until(lambda: (ticket := ticket_of(deployment, name)).attempts and ticket, f"an attempt at {name}")


def test_a_waiting_request_appears_in_notifications_metrics_and_the_page(deployment):
    client, site = deployment.client, StatusClient(deployment, *deployment.running("router"))
    client.schedule(flavor_request("left", "blocker", vcpu=8))
    evenly = {"group": {"name": "web"}, "spread": [{"over": "rack"}]}
    client.submit([flavor_request("left", "<b>vm", **evenly), flavor_request("left", "never", vcpu=9)])
    assert refused(deployment, "<b>vm").error is refused(deployment, "never").error is ErrorCode.NO_VALID_HOST
    wait_until(lambda: site.scrape().total("queue_requests", status="waiting") == 2, "fresh metrics")
    page = site.fetch("/").text
    assert [text in page for text in ("2 waiting", "&lt;b&gt;vm", "<b>vm")] == [True, True, False]

    client.release(["blocker"])
    received_for = deployment.listener.wait_for("request.placed", "<b>vm")
    assert (received_for["placements"][0]["host"], hosts_of(ticket_of(deployment, "<b>vm"))) == ("l", ["l"])
    assert client.why("<b>vm")[-1].ticket.wait_seconds == received_for["wait_seconds"] > 0
    wait_until(
        lambda: site.scrape().total("queue_wait_seconds_sum") >= received_for["wait_seconds"], "the wait to be counted"
    )
    # No event that could make the request feasible has occurred.
    assert [(each.status, each.attempts) for each in client.cancel(["never"])] == [("cancelled", 1)]
    deployment.listener.wait_for("request.cancelled", "never")


def test_a_gang_over_two_shards_preempts_pinned_cpus_and_a_device(deployment):
    client, on_wide = deployment.client, {"flavor": {"name": "right"}, "devices": [{"model": "a100"}]}
    client.schedule(pool_request("low", pool(90, near_devices="required"), **on_wide))
    client.submit([member("head", "job", 2, flavor={"name": "left"}, priority=9)])
    client.submit(
        [pool_request("trainer", pool(80, near_devices="required"), gang={"name": "job", "size": 2}, **on_wide)]
    )
    assert [each["instance"] for each in deployment.listener.wait_for("preemption.announced", "head")["victims"]] == [
        "low"
    ]
    assert isinstance(client.schedule(flavor_request("left", "thief", vcpu=8)), Refused)
    assert list(deployment.placed()) == ["low"]
    client.release(["low"])
    deployment.listener.wait_for("request.placed", "trainer")
    assert deployment.placed() == {"head": "l", "trainer": "wide"}
    assert len(cpus_in(only_placement(ticket_of(deployment, "trainer")).cpusets["app"])) == 80


def test_victims_are_notified_when_a_preemption_is_withdrawn(deployment):
    deployment.client.schedule(request("tenant", vcpu=8, host="r"))
    deployment.client.submit([request("urgent", host="r", priority=9)])
    deployment.listener.wait_for("preemption.announced", "urgent")
    assert victims_of(deployment.client.cancel(["urgent"])[0]) == []
    assert deployment.listener.wait_for("preemption.withdrawn", "urgent")["victims"][0]["instance"] == "tenant"


def test_gangs_time_out_and_nominations_expire_without_any_call(deployment):
    deployment.reload(f"{CONFIG}gang_timeout = 0.2\npreemption_hold = 0.2\n")
    deployment.client.schedule(request("stubborn", vcpu=8, host="r"))
    deployment.client.submit([member("lonely", "pair", 2), request("hopeful", host="r", priority=9)])
    assert "only 1 of 2" in deployment.listener.wait_for("request.timed_out", "lonely")["message"]
    deployment.listener.wait_for("preemption.expired", "hopeful")
    assert ticket_of(deployment, "hopeful").held == ()


def test_a_gang_is_placed_only_when_all_its_binds_have_ended(deployment):
    gate = deployment.gate("bound-2", "bind")
    members = {"bound-1": "left", "bound-2": "right"}
    deployment.client.submit(
        [member(n, "bound", 2, flavor={"name": at}, profile="binding") for n, at in members.items()]
    )
    deployment.wait_until_blocked(gate)
    deployment.client.submit([flavor_request("right", "meanwhile")])
    deployment.listener.wait_for("request.placed", "meanwhile")
    # The worker that still binds must renew the claims of both members.
    time.sleep(PROVISIONAL_SECONDS + 2.5)
    assert sum(row.instances for row in deployment.ledger.hosts().items) == 3
    assert (statuses(deployment, *members), list(deployment.placed())) == (["waiting"] * 2, ["meanwhile"])
    deployment.open_gates()
    deployment.listener.wait_for("request.placed", "bound-1")
    assert deployment.placed().keys() == {"meanwhile", *members}


def test_a_bind_that_fails_or_rejects_is_reported_and_the_rest_of_its_batch_is_placed(deployment):
    names = ("breaks-bind", "rejected", "accepted")
    deployment.client.submit([flavor_request("left", name, profile="binding") for name in names])
    assert refused(deployment, "breaks-bind").error is ErrorCode.PLUGIN_FAILED
    assert refused(deployment, "rejected").message.endswith(r"no volume is named caf\udce9")
    deployment.listener.wait_for("request.placed", "accepted")
    assert list(deployment.placed()) == ["accepted"]


def test_a_stuck_shard_delays_no_other_and_another_router_takes_over(deployment):
    gate = deployment.gate("stuck")
    deployment.client.submit([flavor_request("left", "stuck")])
    deployment.wait_until_blocked(gate)
    deployment.client.submit([flavor_request("left", "behind"), flavor_request("right", "elsewhere")])
    deployment.listener.wait_for("request.placed", "elsewhere")
    [router] = deployment.running("router")
    router.send_signal(signal.SIGKILL)
    router.wait()
    deployment.reset(left=1, right=1)
    deployment.listener.wait_for("request.placed", "behind")
    assert deployment.placed().keys() == {"stuck", "behind", "elsewhere"}
