"""Runs the procedures of docs/operations.md."""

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
from harness.pausable import HUGE_VCPU, SteadyLoad
from harness.servers.rabbitmq import amqp_url_of, vhost_of
from shardsched.api import Client, Placed, Refused
from shardsched.rpc import protocol
from shardsched.rpc.transport import open_transport

PAGE = Path(__file__).parents[2] / "docs" / "operations.md"


def route(first, fallback=""):
    return f"[router]\nroutes = ssd\n[route:ssd]\nflavor = ssd.*\nshard = {first}\nfallback = {fallback}\n"


def needs_ssd(instance):
    return request(instance, flavor={"name": "ssd.small"}, traits={"required": ["CUSTOM_SSD"]})


def test_adding_a_shard_and_moving_a_host_refuse_no_request(make_deployment):
    """The host that moves is the only feasible one for the load, so any gap would cause a refusal."""
    hosts = [host("plain", HUGE_VCPU), host("only", HUGE_VCPU, traits=["CUSTOM_SSD"])]
    with make_deployment("", {"hosts": hosts}) as deployment:
        deployment.reset(default=1, ssd=1, fast=1)
        routers = deployment.running("router")
        with SteadyLoad(deployment, needs_ssd, callers=8) as load:
            deployment.reload(route("default", "ssd"), routers)
            assert load.wait_for_replies().shard == "default"
            deployment.client.report({"aggregates": [shard("ssd", ["only"])]})
            assert load.wait_for_replies().shard == "ssd"
            deployment.reload(route("ssd"), routers)
            load.wait_for_replies()

            deployment.reload(route("ssd", "fast"), routers)
            deployment.client.report({"aggregates": [shard("ssd", []), shard("fast", ["only"])]})
            assert load.wait_for_replies().shard == "fast"
            deployment.reload(route("fast"), routers)


def test_running_workers_follow_a_restore(make_deployment, mariadb):
    with make_deployment("", {"hosts": [host("h1", vcpu=2)]}) as deployment:
        deployment.reset(default=1)
        url = sa.make_url(deployment.database_url)
        server = ["--no-defaults", f"--host={url.host}", f"--port={url.port}", "--user=root", url.database]
        assert isinstance(deployment.client.schedule(request("older")), Placed)
        backup = subprocess.check_output([mariadb.dumper, *server, "--single-transaction"])
        assert isinstance(deployment.client.schedule(request("newer")), Placed)
        assert isinstance(deployment.client.schedule(request("extra")), Refused)

        subprocess.run([mariadb.client, *server], input=backup, check=True)
        wait_until(lambda: deployment.live_workers("default"), "the worker's lease")
        assert deployment.placed() == {"older": "h1"}
        assert hosts_of(deployment.client.schedule(request("extra"))) == ["h1"]


def test_the_broker_permissions_let_a_caller_reach_the_routers_and_nothing_else(deploy, rabbitmq, transport_url):
    for user in ("shardsched", "caller"):
        rabbitmq.control("add_user", user, "secret")
    for line in re.findall(r"^rabbitmqctl (.*)", PAGE.read_text(), re.MULTILINE):
        rabbitmq.control(*shlex.split(line.replace("VHOST", vhost_of(transport_url))))
    cloud = deploy(transport_url=transport_url.replace("guest:guest", "shardsched:secret"))
    cloud.start_all(default=1)

    callers_url = transport_url.replace("guest:guest", "caller:secret")
    with Client(callers_url) as client:
        client.report({"hosts": [host("h1")]})
        assert hosts_of(client.schedule(request("vm"))) == ["h1"]
        client.submit([request("queued")])
    with kombu.Connection(amqp_url_of(transport_url)) as connection:

        def notification():
            with contextlib.suppress(NotFound), connection.channel() as channel:
                return channel.basic_get("notifications.info", no_ack=True)

        assert "queued" in wait_until(notification, "a notification").body

    transport = open_transport(cloud.loaded.oslo_conf, callers_url)
    target = oslo_messaging.Target(
        topic=protocol.shard_topic(protocol.TOPIC, "default"), namespace=protocol.WORKER_NAMESPACE
    )
    with pytest.raises((AccessRefused, oslo_messaging.MessageDeliveryFailure), match="ACCESS_REFUSED"):
        oslo_messaging.get_rpc_client(transport, target, retry=0).cast({}, "metrics")
    transport.cleanup()
