"""`shardsched-nova-scheduler` takes nova-scheduler's place in a deployment, and looks the same from outside."""

import contextlib
import json
import re
import signal
import subprocess
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import amqp
import oslo_messaging
import psutil
import pytest
from nova import baserpc, context, exception, objects

from stack.clients import TOKEN, eventually
from stack.deployment import environment, write_conf
from stack.fleet import PROJECT, USER, Aggregate, Host, uuid_of
from stack.rpc import SchedulerClient, request_spec, server_group
from stack.schedulers import Scheduler, stock_scheduler

COMMAND = str(Path(sys.executable).with_name("shardsched-nova-scheduler"))
NOTIFYING = {
    "oslo_messaging_notifications": {"driver": "messagingv2"},
    "notifications": {"notification_format": "both"},
}


@pytest.fixture(scope="module")
def nova(fleet, tmp_path_factory):
    """The command runs with no arguments and an empty database. oslo.config finds nova.conf in ~/.nova."""
    hosts = [Host("a"), Host("b"), Host("private", traits=("CUSTOM_PRIVATE",))]
    fleet.seed(hosts, [Aggregate("theirs", ["private"], {"filter_tenant_id": "other"})])
    home, name = tmp_path_factory.mktemp("home"), f"mirror_{uuid.uuid4().hex[:8]}"
    (home / ".nova/nova.conf.d").mkdir(parents=True)
    (home / ".nova/nova.conf").write_text(fleet.nova_conf.read_text())
    with fleet.connect("api") as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
    settings = {
        "DEFAULT": {"log_dir": home, "host": "controller", "rpc_ping_enabled": True},
        "oslo_reports": {"log_dir": home},
        "filter_scheduler": {"enabled_filters": "ComputeFilter,AggregateMultiTenancyIsolation"},
        "shardsched_database": {"connection": f"{fleet.databases['api'].rpartition('/')[0]}/{name}"},
        "placement_database": {"connection": fleet.databases["placement"]},
    }
    write_conf(home / ".nova/nova.conf.d/scheduler.conf", settings, NOTIFYING)
    with Scheduler(fleet, name, ["env", f"HOME={home}", COMMAND]) as ours, SchedulerClient(fleet) as client:
        yield SimpleNamespace(fleet=fleet, ours=ours, client=client, home=home, log=home / "nova-scheduler.log")


def new_context():
    return context.RequestContext(USER, PROJECT, is_admin=False, auth_token=TOKEN, overwrite=False)


def select(nova, ctxt, spec, instances=None):
    return nova.client.api.select_destinations(ctxt, spec, instances or [spec.instance_uuid], True, True)


def test_it_passes_the_probes_of_kolla_and_openstack_helm(nova):
    master = psutil.Process(nova.ours.pid)
    processes = [master, *master.children()]
    assert all("nova-scheduler" in it.name() and "nova-scheduler" in " ".join(it.cmdline()) for it in processes)
    peers = {each.raddr.port for it in processes for each in it.net_connections() if each.status == "ESTABLISHED"}
    assert {urlsplit(nova.fleet.transport_url).port, urlsplit(nova.fleet.databases["api"]).port} <= peers

    probe, ctxt = baserpc.BaseAPI("scheduler").client.prepare(server="controller"), context.get_admin_context()
    assert probe.call(ctxt, "ping", arg=None) == {"service": "scheduler", "arg": None}
    with pytest.raises(oslo_messaging.RemoteError, match="Endpoint does not support RPC method"):
        probe.call(ctxt, "pod_health_probe_method_ignore_errors")
    assert probe.prepare(namespace=None, version="1.0").call(ctxt, "oslo_rpc_server_ping") == "pong"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"ram": 2**20}, "No suitable host has enough free MEMORY_MB."),
        ({"extra_specs": {"trait:CUSTOM_PRIVATE": "required"}}, "No suitable host is open to this project."),
        (
            {"extra_specs": {"trait:HW_CPU_X86_SGX": "required"}},
            "No host has the features that the flavor or the image requires.",
        ),
    ],
)
def test_a_fault_has_only_the_cause_and_the_request_id_and_the_log_has_the_rest(nova, fields, cause):
    ctxt = new_context()
    with pytest.raises(exception.NoValidHost) as caught:
        select(nova, ctxt, request_spec(**fields))
    assert caught.value.kwargs["reason"] == f"{cause} (Request {ctxt.request_id})"
    assert re.search(rf"\[None {ctxt.request_id} {USER} {PROJECT} .*\] .* shard default", nova.log.read_text())


def test_sigusr2_writes_a_report_with_no_password_and_stops_nothing(nova):
    master = psutil.Process(nova.ours.pid)
    [router] = [child for child in master.children() if "router" in " ".join(child.cmdline())]
    for process in (master, router):
        process.send_signal(signal.SIGUSR2)
        [file] = eventually(lambda: list(nova.home.glob("nova-scheduler_gurumeditation_*")))
        report = eventually(file.read_text, lambda text: "Configuration" in text)
        assert f"Process {process.pid} " in report
        assert nova.fleet.transport_url not in report
        file.unlink()
    assert select(nova, new_context(), request_spec())
    assert router.is_running()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[router]\ntimeout = soon", "[router] timeout"),
        ("[shardsched_database]\nconnection = {cell1}", "is Nova's; give shardsched a database of its own"),
    ],
)
def test_a_fatal_error_reaches_the_log_file(nova, tmp_path, text, cause):
    (tmp_path / "last.conf").write_text(text.format(**nova.fleet.databases))
    files = ["--config-dir", nova.home / ".nova/nova.conf.d", "--config-file", tmp_path / "last.conf"]
    command = [
        COMMAND,
        "--config-file",
        nova.fleet.nova_conf,
        *files,
        "--log-file",
        tmp_path / "fatal.log",
        "--nodebug",
    ]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, cause in done.stderr) == (2, True)
    assert re.search(f"CRITICAL .*{re.escape(cause)}", (tmp_path / "fatal.log").read_text())


@pytest.mark.slow
def test_with_an_unusable_notification_url_the_check_fails_and_the_scheduler_still_answers(nova, closed_port):
    extra = nova.home / ".nova/nova.conf.d/unusable.conf"
    url = f"kafka://user:hunter2@127.0.0.1:{closed_port}/"
    write_conf(extra, {"oslo_messaging_notifications": {"transport_url": url}})
    cause = "[oslo_messaging_notifications] transport_url needs the Python package confluent_kafka"
    check = [
        "env",
        f"HOME={nova.home}",
        Path(COMMAND).with_name("shardsched"),
        "--as-nova-scheduler",
        "config",
        "check",
    ]
    try:
        done = subprocess.run(check, env=environment(), capture_output=True, text=True, timeout=120, check=False)
        nova.ours.stop()
        nova.ours.start()
        assert select(nova, new_context(), request_spec())
    finally:
        extra.unlink()
        nova.ours.stop()
        nova.ours.start()
    assert (done.returncode, cause in done.stdout) == (2, True)
    assert re.search(f"ERROR .*Running without notifications: {re.escape(cause)}", nova.log.read_text())
    assert "hunter2" not in done.stdout + done.stderr + nova.log.read_text()


@contextlib.contextmanager
def notifications(transport_url):
    """Return a function that waits for a number of notifications, and returns them by topic and event."""
    url, received = urlsplit(transport_url), {}
    with amqp.Connection(f"{url.hostname}:{url.port}", url.username, url.password, virtual_host=url.path[1:]) as broker:
        channel = broker.channel()
        queue = channel.queue_declare(exclusive=True).queue
        channel.queue_bind(queue, "nova", "*.info")

        def read():
            for message in iter(lambda: channel.basic_get(queue, True), None):
                body = json.loads(json.loads(message.body)["oslo.message"])
                received[message.delivery_info["routing_key"], body["event_type"]] = body
            return received

        yield lambda count: eventually(read, lambda found: len(found) == count)


def test_the_notifications_are_those_of_nova_scheduler(nova):
    instances = [str(uuid.uuid4()) for _ in range(2)]
    cell = objects.CellMapping(uuid=uuid_of("cell1"), name="cell1", database_connection="mysql://u:cell-word@db/x")
    spec = request_spec(
        extra_specs={"hw:numa_nodes": "1"},
        image_properties={"os_distro": "debian"},
        instance_uuid=instances[0],
        num_instances=2,
        instance_group=server_group("soft-affinity", members=instances),
        security_groups=objects.SecurityGroupList(objects=[objects.SecurityGroup(name="web")]),
        scheduler_hints={"note": ["hello"]},
        ignore_hosts=["private"],
    )
    cell.disabled, spec.flavor.disabled, spec.flavor.is_public = False, False, True
    spec.requested_destination = objects.Destination(cell=cell, host="a", node="a")
    spec.flavor.created_at = spec.image.created_at = "2026-01-02T03:04:05Z"
    ctxt = new_context()

    def sent():
        with notifications(nova.fleet.transport_url) as wait_for:
            select(nova, ctxt, spec, instances)
            for instance in instances:
                nova.fleet.placement.release(instance)
            return wait_for(4)

    ours = sent()
    assert [secret for secret in (TOKEN, "cell-word") if secret in repr(ours)] == []
    nova.ours.stop()
    # Without NUMATopologyFilter, nova-scheduler too places the server on a host that reports no topology.
    with stock_scheduler(nova.fleet, settings=NOTIFYING):
        stock = sent()
    nova.ours.start()

    assert ours.keys() == stock.keys()
    for key, theirs in stock.items():
        same = ["publisher_id", "priority", *(f"_context_{it}" for it in ("request_id", "user_id", "project_id"))]
        assert [ours[key][name] for name in same] == [theirs[name] for name in same]
        assert comparable(ours[key]["payload"]) == comparable(theirs["payload"]), key


def comparable(payload):
    """Remove the parts in which nova-scheduler exposes its own working state."""
    if "request_spec" in payload:
        # It sends the private attributes of these two Python objects.
        for name in ("numa_topology", "pci_requests"):
            assert payload["request_spec"]["instance_properties"].pop(name)
    else:
        # It adds each chosen host to the group.
        payload["nova_object.data"]["instance_group"]["nova_object.data"].pop("hosts")
    return json.dumps(payload, indent=1, sort_keys=True).splitlines()
