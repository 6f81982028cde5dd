"""Tests the RPC contract from a plain oslo.messaging client."""

import json
import signal

import kombu
import oslo_messaging
import pytest
from oslo_config import cfg

from harness.deployments import Deployment, host, hosts_of, request, shard, wait_until
from harness.servers.rabbitmq import amqp_url_of, vhost_of
from shardsched.api import Client, ErrorCode, Unreachable

ROUTES = """
[router]
routes = lonely, covered
[route:lonely]
flavor = lonely
shard = ssd
[route:covered]
flavor = covered
shard = ssd
fallback = default
"""


@pytest.fixture(scope="module")
def cloud(tmp_path_factory, rabbitmq, mariadb):
    with Deployment(tmp_path_factory.mktemp("rpc"), mariadb.new_database(), rabbitmq.new_vhost(), ROUTES) as cloud:
        cloud.start_all(default=1)
        yield cloud


@pytest.fixture(scope="module")
def call(cloud):
    conf = cfg.ConfigOpts()
    conf([], default_config_files=[])
    transport = oslo_messaging.get_rpc_transport(conf, url=cloud.transport_url)
    target = oslo_messaging.Target(exchange="nova", topic="scheduler", namespace="shardsched", version="1.0")
    client = oslo_messaging.get_rpc_client(transport, target)
    yield lambda method, **arguments: client.call({}, method, **arguments)
    transport.cleanup()


@pytest.fixture(autouse=True)
def _empty_fleet(cloud):
    yield
    cloud.client.release(list(cloud.placed()))
    cloud.client.remove([row.name for row in cloud.client.hosts()], ["ssd"])


def test_the_router_logs_a_padded_name(cloud, call):
    call("schedule", request=request("i", id="padded", project="shop "))
    call("move", instance="i", host=" a", id="padded-move")
    router = cloud.processes[0]
    cloud.wait_for_log(router, "Request 'padded': the name 'shop ' has white space; did you mean 'shop'?")
    cloud.wait_for_log(router, "Request 'padded-move': the name ' a' has white space; did you mean 'a'?")


def test_every_method_speaks_plain_json(call):
    assert call("report", inventory={"hosts": [host("a", vcpu=4), host("b", vcpu=2)]})["changed"] == 2
    assert call("schedule", request=request("i", zone=None, host=None, hints={})) == {
        "status": "placed",
        "shard": "default",
        "placements": [{"instance": "i", "host": "a", "alternates": ["b"]}],
    }
    refused, invalid, placed = call("schedule_many", requests=[request("j", vcpu=5), {"instance": "k"}, request("l")])
    assert refused.pop("message").startswith("no host in shard default")
    assert refused == {
        "status": "refused",
        "shard": "default",
        "error": "no_valid_host",
        "funnel": [{"step": "shard", "left": 2}, {"step": "VCPU", "left": 0}],
    }
    assert invalid.pop("message").endswith("did you mean 'instances'?")
    assert invalid == {"status": "error", "error": "invalid_request"}
    assert placed["status"] == "placed"
    assert call("explain", request=request("m"))["fits"] is True
    assert call("explain_host", request=request("m", exclude=["b"]), host="b")["nodes"][0]["failed_rules"] != []
    assert call("adopt", requests=[request("n", host="b")])[0]["status"] == "placed"

    first = call("allocations", limit=2)
    last = call("allocations", limit=2, marker=first["marker"])
    assert [row["instance"] for row in first["items"] + last["items"]] == ["i", "l", "n"]
    assert last["marker"] is None
    assert [row["name"] for row in call("hosts", marker=call("hosts", limit=1)["marker"])["items"]] == ["b"]

    assert call("remove", hosts=["a"])["error"] == "conflict"
    assert call("release", instances=["i", "l", "x"]) == {"status": "ok", "released": ["i", "l"], "unknown": ["x"]}
    assert call("remove", hosts=["a"], aggregates=[])["hosts"] == ["a"]


@pytest.mark.parametrize(
    ("method", "arguments", "cause"),
    [
        ("schedule", {}, "needs the argument 'request'"),
        ("schedule", {"requests": {}}, "did you mean 'request'?"),
        ("schedule", {"request": "text"}, "expected a map"),
        ("schedule", {"request": request()}, "at least one instance"),
        ("schedule", {"request": request("i", "i")}, "listed twice"),
        ("schedule", {"request": request("i", vcpu=1.5)}, "resources.VCPU: expected a whole number"),
        ("schedule", {"request": request("i", vcpu=-1)}, "resources.VCPU"),
        ("schedule", {"request": request("i", vcpu=True)}, "resources.VCPU"),
        ("schedule", {"request": request("i", vcpu=10**30)}, "resources.VCPU"),
        ("schedule", {"request": request("x" * 256)}, "limit of 255 characters"),
        ("schedule", {"request": request("a\0b")}, "control character"),
        ("schedule", {"request": request("\ud800")}, "Unicode"),
        ("schedule", {"request": request("i", hints={"a": "\ud800"})}, "Unicode"),
        ("schedule", {"request": request(*map(str, range(10_001)))}, "limit of 10,000 instances"),
        ("schedule", {"request": request("i", group={"name": "g", "policy": "antiaffinity"})}, "'anti-affinity'?"),
        ("schedule", {"request": request("i", hints={"same_host": ["j"]})}, "not enforced"),
        ("schedule", {"request": request("i", flavor={"extra_specs": {"trait:X": "required"}})}, "not enforced"),
        ("schedule_many", {"requests": {}}, "expected a list"),
        ("release", {"instances": "i"}, "instances: expected a list"),
        ("report", {"inventory": {"host": []}}, "did you mean 'hosts'?"),
        ("hosts", {"limit": 0}, "limit"),
    ],
)
def test_bad_input_is_refused_by_name(call, method, arguments, cause):
    answer = call(method, **arguments)
    assert (answer["status"], answer["error"]) == ("error", "invalid_request")
    assert cause in answer["message"]


def test_a_call_takes_a_thousand_requests_and_the_client_any_number(cloud, call):
    cloud.client.report({"hosts": [host("a", vcpu=2000)]})
    sent = [request(f"i{number}") for number in range(1001)]
    assert all("limit of 1,000 requests" in each["message"] for each in call("schedule_many", requests=sent))
    assert cloud.placed() == {}
    assert [hosts_of(decision) for decision in cloud.client.schedule_many(sent)] == [["a"]] * 1001
    assert len(list(cloud.client.allocations())) == 1001


def test_a_shard_with_no_worker_fails_alone_and_serves_as_soon_as_it_has_one(cloud):
    client = cloud.client
    client.report({"hosts": [host("a"), host("b")], "aggregates": [shard("ssd", "b")]})
    lonely, covered = request("i", flavor={"name": "lonely"}), request("j", flavor={"name": "covered"})
    unavailable, fallen_back = client.schedule_many([lonely, covered])
    assert unavailable.error is client.explain(lonely).error is ErrorCode.SHARD_UNAVAILABLE
    assert hosts_of(fallen_back) == ["a"]

    [worker] = cloud.start_all(routers=0, ssd=1)
    placed = client.schedule(lonely)
    assert hosts_of(placed) == ["b"]

    worker.send_signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert client.schedule(request("k", flavor={"name": "lonely"})).error is ErrorCode.SHARD_UNAVAILABLE
    assert client.schedule(lonely) == placed


def test_serve_runs_a_router_and_every_shards_workers(deploy, transport_url):
    cloud = deploy(transport_url=transport_url, config=ROUTES)
    serving = cloud.start("serve", "--workers", "2")
    wait_until(lambda: len(cloud.ledger.workers.list_live().workers) == 4, "the workers")
    cloud.wait_for_router()
    cloud.client.report({"hosts": [host("a")], "aggregates": [shard("ssd", "a")]})
    assert hosts_of(cloud.client.schedule(request("i", flavor={"name": "lonely"}))) == ["a"]
    serving.send_signal(signal.SIGINT)
    assert serving.wait() == 0
    assert cloud.ledger.workers.list_live().workers == ()
    assert "Traceback" not in serving.log.read_text()


def test_the_client_says_when_no_router_has_ever_listened(transport_url):
    with Client(transport_url) as client, pytest.raises(Unreachable, match="no router"):
        client.ping()


def test_only_shared_queues_wait_for_acknowledgements(cloud, call, rabbitmq):
    """Without this test, a later version of the library could silently disable the patches to its private parts."""
    call("explain", request=request("vm"))
    listed = rabbitmq.control("list_consumers", "-p", vhost_of(cloud.transport_url), "queue_name", "ack_required")
    waits = dict(line.split() for line in listed.splitlines())
    assert waits["scheduler"] == "true"
    assert {waits[name] for name in waits if name.startswith("scheduler.default.worker")} == {"false"}
    assert "false" in {waits[name] for name in waits if name.startswith("reply_")}


def test_a_routers_messages_equal_those_that_the_library_would_send(cloud, call):
    """From its second call on, a router builds its messages without the library."""
    call("explain", request=request("vm"))
    with kombu.Connection(amqp_url_of(cloud.transport_url)) as connection:
        channel = connection.channel()
        copies, *_ = channel.queue_declare(exclusive=True)
        channel.queue_bind(copies, "nova", "scheduler.#")
        call("explain", request=request("vm"))
        callers, routers = (wait_until(lambda: channel.basic_get(copies, no_ack=True), "a copy") for _ in range(2))
    assert routers.delivery_info["routing_key"].startswith("scheduler.default.worker")
    assert 0 < int(routers.properties.pop("expiration")) <= 1000 * cloud.loaded.settings.router.timeout
    assert routers.properties == {name: it for name, it in callers.properties.items() if name != "expiration"}
    assert json.loads(routers.body).keys() == json.loads(callers.body).keys()
