"""Floods, hung shards, callers that leave and plugins that raise: each harms only its own requests."""

from collections import Counter

import kombu
import oslo_messaging
import pytest

from harness.deployments import wait_until
from harness.stage import fleet, routes, to
from shardsched.api import ErrorCode, Placed
from shardsched.rpc import protocol
from shardsched.rpc.transport import open_transport

CONFIG = routes(sick=None, well=None, dead=None)


@pytest.fixture(scope="module")
def shared(make_stage):
    with make_stage(CONFIG, fleet("sick", "well", "dead")) as stage:
        yield stage


@pytest.fixture
def stage(shared):
    shared.reset(sick=1, well=1)
    return shared


def outcomes(decisions):
    return Counter("placed" if isinstance(decision, Placed) else decision.error for decision in decisions)


def bare_client(stage, timeout):
    """One that never asks again, on a transport of its own."""
    transport = open_transport(stage.loaded.oslo)
    target = oslo_messaging.Target(topic=protocol.TOPIC, namespace=protocol.NAMESPACE, version=protocol.VERSION)
    return oslo_messaging.get_rpc_client(transport, target, timeout=timeout)


def test_by_default_a_shard_takes_32_calls_with_4000_requests(stage):
    first, _ = stage.hold(to("sick", "first-of-many"))
    batches = [[to("sick", f"many-{call}-{number}") for number in range(125)] for call in range(32)]
    calls = [stage.background(stage.client.schedule_many, batch) for batch in batches]
    assert isinstance(stage.client.schedule(to("well", "behind-many")), Placed)
    stage.open_gates()
    assert outcomes([first.result(), *(each for call in calls for each in call.result())]) == {"placed": 4001}


def test_calls_beyond_the_bound_are_turned_away_while_the_rest_wait(stage):
    stage.reload(CONFIG + "max_calls_per_shard = 4\n")
    first, _ = stage.hold(to("sick", "call-0"))
    calls = [first, *(stage.background(stage.client.schedule, to("sick", f"call-{n}")) for n in range(1, 10))]
    wait_until(lambda: sum(call.done() for call in calls) == 6, "the excess to be answered")
    stage.open_gates()
    assert outcomes(call.result() for call in calls) == {"placed": 4, ErrorCode.OVERLOADED: 6}
    assert sum(name.startswith("call-") for name in stage.placed()) == 4


def test_requests_beyond_the_bound_are_turned_away_in_that_shard_alone(stage):
    stage.reload(CONFIG + "max_requests_per_shard = 10\n")
    first, _ = stage.hold(to("sick", "bulk"))
    decisions = stage.client.schedule_many(
        [to(name, f"bulk-{name}-{n}") for name in ("sick", "well") for n in range(10)]
    )
    assert (outcomes(decisions[:10]), outcomes(decisions[10:])) == ({ErrorCode.OVERLOADED: 10}, {"placed": 10})
    stage.open_gates()
    assert isinstance(first.result(), Placed)


def test_a_resent_call_learns_of_its_placement_although_the_shard_is_full(stage):
    stage.reload(CONFIG + "max_calls_per_shard = 1\n")
    [placement] = stage.client.schedule(to("sick", "resent")).placements
    first, _ = stage.hold(to("sick", "fills-the-shard"))
    bare, context = bare_client(stage, 60), {protocol.ABANDONED_KEY: ["the-first-copy"]}
    old, new = bare.call(context, "schedule_many", requests=[to("sick", "resent"), to("sick", "never-placed")])
    assert (old["placements"][0]["host"], new["error"]) == (placement.host, "overloaded")
    stage.open_gates()
    assert isinstance(first.result(), Placed)
    bare.transport.cleanup()


def test_floods_of_a_hung_shard_and_a_dead_one_leave_the_router_to_the_others(stage):
    bound = stage.loaded.settings.router.max_calls_per_shard
    first, _ = stage.hold(to("sick", "flood"))
    bare = bare_client(stage, 100)
    hung = [stage.background(bare.call, {}, "schedule", request=to("sick", f"flood-{n}")) for n in range(bound + 20)]
    wait_until(lambda: sum(call.done() for call in hung) == 21, "the excess to be answered")
    dead = [stage.background(stage.client.schedule, to("dead", f"dead-{n}")) for n in range(40)]

    assert isinstance(stage.client.schedule(to("well", "beside-the-flood")), Placed)
    assert outcomes(call.result() for call in dead) == {ErrorCode.SHARD_UNAVAILABLE: 40}
    assert not first.done()
    stage.open_gates()
    assert Counter(call.result().get("error") for call in hung) == {None: bound - 1, "overloaded": 21}
    bare.transport.cleanup()


def test_a_request_that_hangs_past_its_deadline_claims_nothing(stage):
    stage.reload(CONFIG + "timeout = 5\n")
    answer, pid = stage.hold(to("sick", "overdue", id="req-overdue"))
    assert answer.result().error is ErrorCode.DEADLINE_EXCEEDED
    stage.open_gates()
    log = stage.process(pid).log
    wait_until(lambda: "req-overdue" in log.read_text() or "overdue" in stage.placed(), "the worker to finish")
    assert "overdue" not in stage.placed()


@pytest.mark.parametrize(
    ("plugin", "name"), [("filter", "TroubleFilter"), ("weigher", "TroubleWeigher"), ("matcher", "trouble")]
)
def test_a_plugin_that_raises_fails_its_own_request_and_not_its_batch(stage, plugin, name):
    names = [f"before-{plugin}", f"breaks-{plugin}", f"after-{plugin}"]
    before, broken, after = stage.client.schedule_many([to("well", each) for each in names])
    assert (type(before), type(after)) == (Placed, Placed)
    assert broken.error is ErrorCode.PLUGIN_FAILED
    assert f"the plugin {name} " in broken.message
    assert stage.placed().keys() & names == {names[0], names[2]}


def test_a_caller_that_has_gone_delays_nobody(stage):
    """The library keeps trying each reply to a missing queue, and the router has 30 connections to reply on."""
    first, _ = stage.hold(to("sick", "gone"))
    leaving, names = bare_client(stage, 3), {f"gone-{number}" for number in range(60)}
    for call in [stage.background(leaving.call, {}, "schedule", request=to("sick", name)) for name in names]:
        assert isinstance(call.exception(), oslo_messaging.MessagingTimeout)
    reply_queue = leaving.transport._driver._reply_q
    leaving.transport.cleanup()
    with kombu.Connection(stage.transport_url.replace("rabbit:", "amqp:")) as connection:
        connection.channel().queue_delete(reply_queue)
    stage.open_gates()
    first.result()
    wait_until(lambda: names <= stage.placed().keys(), "the replies to be due")

    staying = bare_client(stage, 20)
    for number in range(10):
        assert staying.call({}, "schedule", request=to("well", f"stays-{number}"))["status"] == "placed"
    staying.transport.cleanup()
    [router] = stage.running("router")
    router.terminate()
    assert router.wait(30) == 0
