"""Floods, hung shards, callers that leave and plugins that raise: each harms only its own requests."""

from collections import Counter

import kombu
import oslo_messaging
import pytest

from harness.deployments import wait_until
from harness.pausable import flavor_request, fleet, routes
from harness.servers.rabbitmq import amqp_url_of
from shardsched.api import ErrorCode, Placed
from shardsched.rpc import protocol
from shardsched.rpc.transport import open_transport

CONFIG = routes(sick=None, well=None, dead=None)


@pytest.fixture(scope="module")
def shared(make_deployment):
    with make_deployment(CONFIG, fleet("sick", "well", "dead")) as deployment:
        yield deployment


@pytest.fixture
def deployment(shared):
    shared.reset(sick=1, well=1)
    return shared


def outcomes(decisions):
    return Counter("placed" if isinstance(decision, Placed) else decision.error for decision in decisions)


def bare_client(deployment, timeout):
    """Return a client that never retries, on its own transport."""
    transport = open_transport(deployment.loaded.oslo_conf)
    target = oslo_messaging.Target(topic=protocol.TOPIC, namespace=protocol.NAMESPACE, version=protocol.VERSION)
    return oslo_messaging.get_rpc_client(transport, target, timeout=timeout)


def test_by_default_a_shard_takes_32_calls_with_4000_requests(deployment):
    first, _ = deployment.block_request(flavor_request("sick", "first-of-many"))
    batches = [[flavor_request("sick", f"many-{call}-{number}") for number in range(125)] for call in range(32)]
    calls = [deployment.background(deployment.client.schedule_many, batch) for batch in batches]
    assert isinstance(deployment.client.schedule(flavor_request("well", "behind-many")), Placed)
    deployment.open_gates()
    assert outcomes([first.result(), *(each for call in calls for each in call.result())]) == {"placed": 4001}


def test_calls_beyond_the_limit_are_rejected_while_the_rest_wait(deployment):
    deployment.reload(CONFIG + "max_calls_per_shard = 4\n")
    first, _ = deployment.block_request(flavor_request("sick", "call-0"))
    calls = [
        first,
        *(deployment.background(deployment.client.schedule, flavor_request("sick", f"call-{n}")) for n in range(1, 10)),
    ]
    wait_until(lambda: sum(call.done() for call in calls) == 6, "the excess to be answered")
    deployment.open_gates()
    assert outcomes(call.result() for call in calls) == {"placed": 4, ErrorCode.OVERLOADED: 6}
    assert sum(name.startswith("call-") for name in deployment.placed()) == 4


def test_requests_beyond_the_limit_are_rejected_in_that_shard_only(deployment):
    deployment.reload(CONFIG + "max_requests_per_shard = 10\n")
    first, _ = deployment.block_request(flavor_request("sick", "bulk"))
    decisions = deployment.client.schedule_many(
        [flavor_request(name, f"bulk-{name}-{n}") for name in ("sick", "well") for n in range(10)]
    )
    assert (outcomes(decisions[:10]), outcomes(decisions[10:])) == ({ErrorCode.OVERLOADED: 10}, {"placed": 10})
    deployment.open_gates()
    assert isinstance(first.result(), Placed)


def test_a_resent_call_gets_its_placement_although_the_shard_is_overloaded(deployment):
    deployment.reload(CONFIG + "max_calls_per_shard = 1\n")
    [placement] = deployment.client.schedule(flavor_request("sick", "resent")).placements
    first, _ = deployment.block_request(flavor_request("sick", "fills-the-shard"))
    bare, context = bare_client(deployment, 60), {protocol.ABANDONED_KEY: ["the-first-copy"]}
    old, new = bare.call(
        context, "schedule_many", requests=[flavor_request("sick", "resent"), flavor_request("sick", "never-placed")]
    )
    assert (old["placements"][0]["host"], new["error"]) == (placement.host, "overloaded")
    deployment.open_gates()
    assert isinstance(first.result(), Placed)
    bare.transport.cleanup()


def test_floods_to_a_hung_shard_and_a_dead_one_do_not_affect_the_others(deployment):
    bound = deployment.loaded.settings.router.max_calls_per_shard
    first, _ = deployment.block_request(flavor_request("sick", "flood"))
    bare = bare_client(deployment, 100)
    hung = [
        deployment.background(bare.call, {}, "schedule", request=flavor_request("sick", f"flood-{n}"))
        for n in range(bound + 20)
    ]
    wait_until(lambda: sum(call.done() for call in hung) == 21, "the excess to be answered")
    dead = [deployment.background(deployment.client.schedule, flavor_request("dead", f"dead-{n}")) for n in range(40)]

    assert isinstance(deployment.client.schedule(flavor_request("well", "beside-the-flood")), Placed)
    assert outcomes(call.result() for call in dead) == {ErrorCode.SHARD_UNAVAILABLE: 40}
    assert not first.done()
    deployment.open_gates()
    assert Counter(call.result().get("error") for call in hung) == {None: bound - 1, "overloaded": 21}
    bare.transport.cleanup()


def test_a_request_that_hangs_past_its_deadline_claims_nothing(deployment):
    deployment.reload(CONFIG + "timeout = 5\n")
    answer, pid = deployment.block_request(flavor_request("sick", "overdue", id="req-overdue"))
    assert answer.result().error is ErrorCode.DEADLINE_EXCEEDED
    deployment.open_gates()
    log = deployment.process(pid).log
    wait_until(lambda: "req-overdue" in log.read_text() or "overdue" in deployment.placed(), "the worker to finish")
    assert "overdue" not in deployment.placed()


@pytest.mark.parametrize(
    ("plugin", "name"), [("filter", "FaultFilter"), ("weigher", "FaultWeigher"), ("matcher", "faults")]
)
def test_a_plugin_that_raises_fails_its_own_request_and_not_its_batch(deployment, plugin, name):
    names = [f"before-{plugin}", f"breaks-{plugin}", f"after-{plugin}"]
    before, broken, after = deployment.client.schedule_many([flavor_request("well", each) for each in names])
    assert (type(before), type(after)) == (Placed, Placed)
    assert broken.error is ErrorCode.PLUGIN_FAILED
    assert f"the plugin {name} " in broken.message
    assert deployment.placed().keys() & names == {names[0], names[2]}


def test_a_disconnected_caller_delays_no_other(deployment):
    """The library retries each reply to a missing queue, and the router has only 30 connections for replies."""
    first, _ = deployment.block_request(flavor_request("sick", "gone"))
    leaving, names = bare_client(deployment, 3), {f"gone-{number}" for number in range(60)}
    for call in [
        deployment.background(leaving.call, {}, "schedule", request=flavor_request("sick", name)) for name in names
    ]:
        assert isinstance(call.exception(), oslo_messaging.MessagingTimeout)
    reply_queue = leaving.transport._driver._reply_q
    leaving.transport.cleanup()
    with kombu.Connection(amqp_url_of(deployment.transport_url)) as connection:
        connection.channel().queue_delete(reply_queue)
    deployment.open_gates()
    first.result()
    wait_until(lambda: names <= deployment.placed().keys(), "the replies to be due")

    staying = bare_client(deployment, 20)
    for number in range(10):
        assert staying.call({}, "schedule", request=flavor_request("well", f"stays-{number}"))["status"] == "placed"
    staying.transport.cleanup()
    [router] = deployment.running("router")
    router.terminate()
    assert router.wait(30) == 0
