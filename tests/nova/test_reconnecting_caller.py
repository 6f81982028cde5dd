"""A call is served even if its caller reads no replies for a while, as when a conductor reconnects to the broker."""

import json
import time
import uuid

import kombu
import pytest

from harness.servers.rabbitmq import amqp_url_of
from stack.clients import eventually
from stack.fleet import PROJECT, USER, Host
from stack.rpc import primitive_of, request_spec
from stack.shardsched_service import Shardsched

ROUTER_TIMEOUT = 5


class DisconnectedCaller:
    """Calls `select_destinations` with a reply queue that has no consumer until `read_result`."""

    def __init__(self, broker):
        self.spec, self._broker, self._replies = request_spec(), broker, f"reply_{uuid.uuid4().hex}"
        self._channel = broker.channel()
        self._channel.queue_declare(self._replies, auto_delete=False)
        arguments = {"spec_obj": primitive_of(self.spec), "instance_uuids": [self.spec.instance_uuid]}
        call = {"method": "select_destinations", "version": "4.5", "args": arguments, "_timeout": 120}
        call |= {"_msg_id": uuid.uuid4().hex, "_unique_id": uuid.uuid4().hex, "_reply_q": self._replies}
        call |= {"_context_project_id": PROJECT, "_context_user_id": USER, "_context_request_id": f"req-{uuid.uuid4()}"}
        envelope = {"oslo.version": "2.0", "oslo.message": json.dumps(call)}
        kombu.Producer(self._channel).publish(envelope, exchange="nova", routing_key="scheduler", expiration=1800)
        # A router sends a heartbeat before it looks for the caller.
        eventually(lambda: self._channel.queue_declare(self._replies, passive=True).message_count)

    def read_result(self):
        replies = []
        queue = kombu.Queue(self._replies, no_declare=True)
        with kombu.Consumer(self._channel, queue, callbacks=[lambda body, _message: replies.append(body)], no_ack=True):
            while not (last := [it for it in (json.loads(it["oslo.message"]) for it in replies) if it["ending"]]):
                self._broker.drain_events(timeout=60)
        assert last[0]["failure"] is None
        return last[0]["result"]


@pytest.fixture(scope="module")
def ours(fleet):
    fleet.seed([Host("only")])
    with Shardsched(fleet, settings={"router": {"timeout": ROUTER_TIMEOUT}}) as running:
        yield running


@pytest.fixture
def caller(fleet, ours):
    with kombu.Connection(amqp_url_of(fleet.transport_url)) as broker:
        yield DisconnectedCaller(broker)


def test_the_wait_for_the_caller_does_not_count_against_the_routers_timeout(caller):
    time.sleep(ROUTER_TIMEOUT + 1)
    assert [each["host"] for each in caller.read_result()] == ["only"]


def test_a_router_that_stops_meanwhile_leaves_the_call_to_the_next(fleet, ours, caller):
    instance = caller.spec.instance_uuid
    ours.stop()
    assert "is back in the queue, because the router stopped" in ours.log.read_text()
    assert fleet.placement.allocations(instance) == {}
    assert instance not in ours.ledger_text()
    ours.start()
    assert [each["host"] for each in caller.read_result()] == ["only"]
    assert fleet.placement.allocations(instance)
