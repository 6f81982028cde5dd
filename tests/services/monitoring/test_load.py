"""A real router reads load from a real Prometheus, with the default queries."""

import contextlib
import signal
import socket

import pytest

from harness.deployments import host, hosts_of, request, wait_until
from harness.exporters import QUERIES, ComputeNode
from harness.monitoring import LISTEN, StatusClient, program
from harness.servers.prometheus import Prometheus
from shardsched.model.hosts.load import HostLoadSettings
from shardsched.router.load.collector import collect
from shardsched.router.load.prometheus import QueryFailed

PLUGINS = "[filter_scheduler]\nenabled_filters = LoadFilter\nweight_classes = LoadWeigher\n"
INSTANCES = {"x": (4, 2048), "y": (3.75, 1024)}


@pytest.fixture(scope="module")
def prometheus():
    program("prometheus")
    nodes = [ComputeNode("hot.example.org", INSTANCES), ComputeNode("cool", {"z": (1, 512)}, free_huge_mb=4096)]
    with contextlib.ExitStack() as stack:
        for node in nodes:
            stack.callback(node.close)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        status_port = listener.getsockname()[1]
        server = stack.enter_context(Prometheus([status_port, *(node.port for node in nodes)]))
        server.url, server.status_port = f"http://127.0.0.1:{server.port}", status_port
        listener.close()
        wait_until(lambda: len(server.query(QUERIES["host_cpu_query"])) == 2, "two scrapes of both hosts")
        yield server


def fill(cloud):
    cloud.client.report({"hosts": [host("hot"), host("cool", 16)]})
    cloud.client.adopt([request("x", "y", host="hot"), request("z", vcpu=12, host="cool")])


def test_boots_follow_the_load_and_a_silent_prometheus_raises_an_alert_but_delays_nothing(
    deploy, transport_url, mariadb, prometheus
):
    def config(url):
        options = {"prometheus_url": url, "interval": 0.3, "max_age": 4, "window": 1} | QUERIES
        listen = LISTEN.replace(":0", f":{prometheus.status_port}")
        return listen + PLUGINS + "[load]\n" + "".join(f"{name} = {value}\n" for name, value in options.items())

    def fits_on_hot():
        return cloud.client.explain(request("new", host="hot")).fits

    cloud = deploy(mariadb.new_database(), transport_url, config(prometheus.url))
    router, _ = cloud.start_all(default=1)
    fill(cloud)

    def is_measured():
        records = cloud.ledger.loads.read_all().values()
        hosts = sorted(record.load.total.latest for record in records)
        instances = {name: it.smoothed.latest for record in records for name, it in record.history.instances.items()}
        return hosts == [(1, 512), (7.75, 3072)] and instances == INSTANCES | {"z": (1, 512)}

    wait_until(is_measured, "the exporters' figures in the ledger")
    wait_until(lambda: not fits_on_hot(), "the worker to read the samples")
    assert hosts_of(cloud.client.schedule(request("first"))) == ["cool"]
    status = StatusClient(cloud, router)
    wait_until(lambda: status.scrape().total("load_hosts", state="fresh") == 2, "fresh load in the metrics")

    # This server accepts a connection and never answers.
    with socket.create_server(("127.0.0.1", 0)) as silent:
        cloud.configure(config(f"http://127.0.0.1:{silent.getsockname()[1]}"))
        router.send_signal(signal.SIGHUP)
        silent.settimeout(60)
        with silent.accept()[0]:
            wait_until(fits_on_hot, "the load to go stale")
            assert hosts_of(cloud.client.schedule(request("second"))) == ["hot"]
            assert "did not answer" not in router.log.read_text()
            summary = "2 hosts of the shard default"
            wait_until(lambda: summary in str(prometheus.active_alerts().get("ShardschedLoadStale")), "the alert")


@pytest.mark.parametrize(
    ("options", "message", "is_stored"),
    [
        ({"host_cpu_query": "rate("}, "host_cpu_query failed: Prometheus answered .*parse error", False),
        ({"host_cpu_query": "up[1m]"}, "something other than an instant vector", False),
        ({"host_memory_query": "up"}, "host_memory_query failed: its series have no label named nodename", False),
        ({"host_cpu_query": "node_uname_info * NaN"}, "no host in common", False),
        ({"instance_cpu_query": "up"}, "no label named instance_id", True),
    ],
)
def test_a_wrong_query_is_named(deploy, prometheus, options, message, is_stored):
    cloud = deploy()
    fill(cloud)
    with pytest.raises(QueryFailed, match=message):
        collect(cloud.ledger.loads, HostLoadSettings(prometheus_url=prometheus.url, **options))
    assert bool(cloud.ledger.loads.read_all()) == is_stored


def test_the_unchanged_defaults_work_and_an_error_never_has_the_password(deploy, prometheus, closed_port):
    cloud = deploy()
    fill(cloud)
    with pytest.raises(QueryFailed, match=r"^\[load\] host_cpu_query failed: Prometheus cannot be reached$"):
        collect(cloud.ledger.loads, HostLoadSettings(prometheus_url=f"http://user:secret@127.0.0.1:{closed_port}"))
    collect(cloud.ledger.loads, HostLoadSettings(prometheus_url=prometheus.url.replace("//", "//user:secret@") + "/"))
    cool, hot = sorted(record.load.total.latest for record in cloud.ledger.loads.read_all().values())
    assert (cool.memory_mb, hot.memory_mb, 0 < cool.cpus < hot.cpus) == (512, 3072, True)
