"""Requests that wait for a plugin delay no other request, and keep every guarantee."""

import contextlib
import time

import pytest

from harness.deployments import host, hosts_of, request, shard, wait_until
from shardsched.api import ErrorCode, Placed, Refused
from shardsched.cli.wiring import open_scheduler
from shardsched.engine import Advice, Plugin, Reject, Wait
from shardsched.model.requests.overrides import Overrides
from shardsched.model.requests.request import Request
from shardsched.router.router import Router
from shardsched.shards.jobs import waiting_requests
from shardsched.shards.local import LocalWorkers


def slow(*instances, **fields):
    return request(*instances, profile="slow", **fields)


def stopping_at(point, gate, result=None):
    def step(self, first, *_):
        name = getattr(first, "request", first).instances[0]
        if name.startswith("held"):
            gate.pass_through(name)
        return Advice() if point == "advise" else result

    return type("Stopper", (Plugin,), {point: step})


@pytest.mark.parametrize("point", ["advise", "permit", "bind"])
def test_a_slow_plugin_delays_neither_its_batch_nor_the_next(using, gate, point):
    cloud = using(stopping_at(point, gate))
    call = cloud.background(cloud.client.schedule_many, [slow("held"), request("plain"), slow("quick")])
    wait_until(lambda: gate.arrived and cloud.placed().keys() == {"plain", "quick"}, "the rest of the batch")
    assert [type(cloud.client.schedule(each)) for each in (request("next"), slow("next-too"))] == [Placed] * 2
    assert not call.done()
    gate.open()
    assert [type(decision) for decision in call.result()] == [Placed] * 3


def test_during_a_bind_the_capacity_and_the_instance_are_claimed_and_a_repeat_waits(using, gate, database_url):
    cloud = using(stopping_at("bind", gate), database_url=database_url)
    first = cloud.begin(slow("held", vcpu=4, host="a"))
    wait_until(lambda: gate.arrived, "the bind")
    repeats = [cloud.begin(slow("held", vcpu=4, host="a")), cloud.begin(request("held", vcpu=4, host="a"))]
    with open_scheduler(cloud.loaded) as other_worker:
        assert isinstance(other_worker.schedule(request("rival", host="a")), Refused)
        assert other_worker.schedule(request("held", host="b")).error is ErrorCode.CONFLICT
        assert other_worker.schedule(slow("held", host="b")).error is ErrorCode.CONFLICT
    assert (cloud.placed(), cloud.used(), cloud.findings()) == ({}, 4, ())
    assert not any(each.done() for each in (first, *repeats))
    gate.open()
    assert [hosts_of(each.result()) for each in (first, *repeats)] == [["a"]] * 3
    assert (gate.arrived, cloud.placed(), cloud.used()) == (["held"], {"held": "a"}, 4)


def test_a_repeat_that_waited_for_a_refused_request_is_decided_again(using, gate, database_url):
    cloud = using(stopping_at("bind", gate, Reject("no")), database_url=database_url)
    first = cloud.begin(slow("held"))
    wait_until(lambda: gate.arrived, "the bind")
    repeat = cloud.begin(request("held"))
    cloud.client.schedule(request("after"))
    gate.open()
    assert (type(first.result()), type(repeat.result()), cloud.used()) == (Refused, Placed, 2)


def test_a_release_during_a_bind_is_final_for_the_whole_request(using, gate, database_url):
    cloud = using(stopping_at("bind", gate), database_url=database_url)
    answer = cloud.begin(slow("held", "sibling"))
    wait_until(lambda: gate.arrived, "the bind")
    cloud.client.release(["held"])
    gate.open()
    assert (answer.result().error, cloud.placed(), cloud.used()) == (ErrorCode.CONFLICT, {}, 0)


def test_a_bind_that_outlasts_the_deadline_loses_its_capacity_and_places_nothing(using, gate):
    undone = []

    class Reserving(Plugin):
        def reserve(self, binding):
            return None

        def unreserve(self, binding):
            undone.append(binding)

    cloud = using(Reserving, stopping_at("bind", gate))
    cloud.configure("[profile:slow]\nplugins = Reserving, Stopper\n[router]\ntimeout = 4\n")
    with open_scheduler(cloud.loaded) as hasty:
        # This starts the worker now, so that its start-up does not count against the request's timeout.
        hasty.explain(slow("held"))
        assert hasty.schedule(slow("held")).error is ErrorCode.DEADLINE_EXCEEDED
        wait_until(lambda: cloud.used() == 0, "the room to lapse")
        gate.open()
        wait_until(lambda: undone, "the reservation to be undone")
    assert (gate.arrived, cloud.placed(), cloud.used()) == (["held"], {}, 0)


def test_a_permit_waits_for_its_partner_or_times_out(using):
    class Pairs(Plugin):
        def __init__(self, rules):
            self.seen = set()

        def permit(self, binding):
            self.seen.add(binding.request.instances[0])
            hints = binding.request.hints
            return None if hints["with"] in self.seen else Wait(float(hints["for"]), "its partner never came")

    routes = "[router]\nroutes = r\n[route:r]\nflavor = far\nshard = full\nfallback = default\n"
    cloud = using(Pairs, config=routes)
    cloud.client.report({"hosts": [host("tiny", vcpu=1)], "aggregates": [shard("full", ["tiny"])]})
    # The second request reaches the first one's shard only after a refusal elsewhere.
    pair = [slow("x", hints={"with": "y", "for": "40"}), slow("y", vcpu=2, hints={"with": "x", "for": "40"})]
    pair[1]["flavor"] = {"name": "far"}
    assert [type(each) for each in cloud.client.schedule_many(pair)] == [Placed, Placed]
    began = time.monotonic()
    refusal = cloud.client.schedule(slow("z", hints={"with": "nobody", "for": "0.2"}))
    assert refusal.message.endswith("after a wait of 0.2 s, its partner never came")
    assert time.monotonic() - began >= 0.2
    assert cloud.used() == 3


def test_calls_that_wait_for_plugins_have_a_separate_limit(using, gate):
    cloud = using(stopping_at("bind", gate), config="[router]\nmax_calls_per_shard = 1\n")
    first = cloud.begin(slow("held"))
    wait_until(lambda: gate.arrived, "the bind")
    wait_until(lambda: isinstance(cloud.client.schedule(request("plain")), Placed), "a plain request to be let in")
    names = (f"more-{number}" for number in range(1000))
    wait_until(
        lambda: "waiting for plugins" in getattr(cloud.client.schedule(slow(next(names))), "message", ""), "a bound"
    )
    gate.open()
    assert hosts_of(first.result())


def test_racing_workers_with_failing_binds_leave_exactly_the_placements_that_they_reported(using, database_url):
    class Flaky(Plugin):
        def advise(self, request, nodes):
            return Advice()

        def bind(self, binding):
            return Reject("no") if binding.request.instances[0].endswith(("0", "3", "6")) else None

    cloud = using(Flaky, database_url=database_url)
    cloud.client.report({"hosts": [host("a", vcpu=20), host("b", vcpu=20)]})
    sent = [slow(f"vm-{number}") for number in range(60)]
    with open_scheduler(cloud.loaded) as other:
        theirs = cloud.background(other.schedule_many, sent[::-1])
        decisions = cloud.client.schedule_many(sent) + theirs.result()
    assert {type(each) for each in decisions} == {Placed, Refused}
    answered = {(each.instance, each.host) for found in decisions for each in getattr(found, "placements", ())}
    assert answered == set(cloud.placed().items())
    assert cloud.used() == len(answered) <= 40


def test_an_adapters_hold_passes_the_permits_first(using):
    class RejectingPermit(Plugin):
        def permit(self, binding):
            return Reject("no") if binding.request.id == "barred" else None

    cloud = using(RejectingPermit)
    settings = cloud.loaded.settings
    workers = cloud.enter_context(contextlib.closing(LocalWorkers(cloud.ledger, settings)))
    router = cloud.enter_context(contextlib.closing(Router(settings.router, cloud.ledger, workers)))
    sent = [
        Request((name,), {"VCPU": 1}, name, profile="slow", overrides=Overrides(claim_mode="hold"))
        for name in ("barred", "welcome")
    ]
    assert [type(each) for each in router.schedule(sent)] == [Refused, Placed]
    assert (cloud.ledger.holds.confirm(sent), list(cloud.placed()), cloud.used()) == ([False, True], ["welcome"], 1)


def test_a_worker_that_cannot_start_threads_rejects_only_the_requests_that_would_wait(using, monkeypatch):
    class Binder(Plugin):
        def bind(self, binding):
            pass

    def out_of_threads(*_):
        raise RuntimeError("can't start new thread")

    cloud = using(Binder)
    monkeypatch.setattr(waiting_requests, "start_daemon_thread", out_of_threads)
    waiting, plain = cloud.client.schedule_many([request("waits", profile="slow"), request("plain")])
    assert (waiting.error, type(plain)) == (ErrorCode.OVERLOADED, Placed)
