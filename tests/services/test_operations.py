"""The procedures of docs/operations.md."""

import contextlib
import re
import shlex
import subprocess
from pathlib import Path

import kombu
import oslo_messaging
import pytest
import sqlalchemy as sa
from amqp.exceptions import AccessRefused, NotFound

from harness.deployments import host, hosts_of, request, shard, wait_until
from harness.stage import ROOMY, SteadyLoad
from shardsched.api import Client, Placed, Refused
from shardsched.rpc import protocol
from shardsched.rpc.transport import open_transport

PAGE = Path(__file__).parents[2] / "docs" / "operations.md"


def route(first, fallback=""):
    return f"[router]\nroutes = ssd\n[route:ssd]\nflavor = ssd.*\nshard = {first}\nfallback = {fallback}\n"


def needs_ssd(instance):
    return request(instance, flavor={"name": "ssd.small"}, traits={"required": ["CUSTOM_SSD"]})


def test_adding_a_shard_and_moving_a_host_refuse_no_request(make_stage):
    """The host that moves is the only one that suits the load, so any gap would show."""
    hosts = [host("plain", ROOMY), host("only", ROOMY, traits=["CUSTOM_SSD"])]
    with make_stage("", {"hosts": hosts}) as stage:
        stage.reset(default=1, ssd=1, fast=1)
        routers = stage.running("router")
        with SteadyLoad(stage, needs_ssd, callers=8) as load:
            stage.reload(route("default", "ssd"), routers)
            assert load.go_on().shard == "default"
            stage.client.report({"aggregates": [shard("ssd", ["only"])]})
            assert load.go_on().shard == "ssd"
            stage.reload(route("ssd"), routers)
            load.go_on()

            stage.reload(route("ssd", "fast"), routers)
            stage.client.report({"aggregates": [shard("ssd", []), shard("fast", ["only"])]})
            assert load.go_on().shard == "fast"
            stage.reload(route("fast"), routers)


def test_running_workers_follow_a_restore(make_stage):
    with make_stage("", {"hosts": [host("h1", vcpu=2)]}) as stage:
        stage.reset(default=1)
        url = sa.make_url(stage.database_url)
        server = ["--no-defaults", f"--host={url.host}", f"--port={url.port}", "--user=root", url.database]
        assert isinstance(stage.client.schedule(request("older")), Placed)
        backup = subprocess.check_output(["mariadb-dump", *server, "--single-transaction"])
        assert isinstance(stage.client.schedule(request("newer")), Placed)
        assert isinstance(stage.client.schedule(request("extra")), Refused)

        subprocess.run(["mariadb", *server], input=backup, check=True)
        wait_until(lambda: stage.live_workers("default"), "the worker's lease")
        assert stage.placed() == {"older": "h1"}
        assert hosts_of(stage.client.schedule(request("extra"))) == ["h1"]


def test_the_broker_permissions_let_a_caller_reach_the_routers_and_nothing_else(deploy, rabbitmq, transport_url):
    for user in ("shardsched", "caller"):
        rabbitmq.control("add_user", user, "secret")
    for line in re.findall(r"^rabbitmqctl (.*)", PAGE.read_text(), re.MULTILINE):
        rabbitmq.control(*shlex.split(line.replace("VHOST", transport_url.rpartition("/")[2])))
    cloud = deploy(transport_url=transport_url.replace("guest:guest", "shardsched:secret"))
    cloud.start_all(default=1)

    callers_url = transport_url.replace("guest:guest", "caller:secret")
    with Client(callers_url) as client:
        client.report({"hosts": [host("h1")]})
        assert hosts_of(client.schedule(request("vm"))) == ["h1"]
        client.submit([request("queued")])
    with kombu.Connection(transport_url.replace("rabbit://", "amqp://")) as connection:

        def notification():
            with contextlib.suppress(NotFound), connection.channel() as channel:
                return channel.basic_get("notifications.info", no_ack=True)

        assert "queued" in wait_until(notification, "a notification").body

    transport = open_transport(cloud.loaded.oslo, callers_url)
    target = oslo_messaging.Target(
        topic=protocol.shard_topic(protocol.TOPIC, "default"), namespace=protocol.WORKER_NAMESPACE
    )
    with pytest.raises((AccessRefused, oslo_messaging.MessageDeliveryFailure), match="ACCESS_REFUSED"):
        oslo_messaging.get_rpc_client(transport, target, retry=0).cast({}, "metrics")
    transport.cleanup()
