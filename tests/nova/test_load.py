"""Under Nova, boots and `rebalance --level --apply` follow the load in a real Prometheus."""

from contextlib import closing

import pytest

from harness.exporters import QUERIES, ComputeNode
from harness.monitoring import program
from harness.servers.prometheus import Prometheus
from stack.clients import eventually
from stack.cloud import Cloud
from stack.fleet import Host
from stack.shardsched_service import Shardsched

# By allocations alone, the scheduler prefers the large host.
HOSTS = tuple(
    Host(name, resources={"VCPU": cpus, "MEMORY_MB": 2048 * cpus, "DISK_GB": 40 * cpus})
    for name, cpus in (("large", 32), ("small", 24))
)


@pytest.fixture(scope="module")
def cloud(rabbitmq, mariadb, tmp_path_factory):
    program("prometheus")
    with Cloud(tmp_path_factory.mktemp("load"), rabbitmq, mariadb, hosts=HOSTS) as running:
        yield running


def wait_for_cpu_load(ours, **expected):
    eventually(
        lambda: {row["name"]: row["cpu"] for row in ours.rows("host", "load")},
        lambda measured: measured == pytest.approx(expected, abs=0.01),
    )


@pytest.mark.slow
def test_a_hot_host_gets_no_boot_and_is_relieved_by_a_live_migration(cloud):
    nova = cloud.compute
    with (
        closing(ComputeNode("large.example.org")) as large,
        closing(ComputeNode("small")) as small,
        Prometheus([large.port, small.port]) as prometheus,
    ):
        load = {"prometheus_url": f"http://127.0.0.1:{prometheus.port}", "interval": 0.5, "warm_up": 0, "window": 2}
        plugins = {"enabled_filters": "ComputeFilter,LoadFilter", "weight_classes": "all_weighers,LoadWeigher"}
        with Shardsched(cloud, settings={"load": load | QUERIES, "filter_scheduler": plugins}) as ours:
            flavor = nova.new_flavor()
            first, second = nova.boot_many(flavor, 2, host="large")
            large.instances = {first.id: (20, 512), second.id: (11, 512)}
            wait_for_cpu_load(ours, large=31 / 32, small=0)
            [planned] = eventually(lambda: ours.rows("rebalance", "--level"))
            assert (planned["instance"], planned["to"]) == (second.id, "small")
            assert {server.host for server in nova.boot_many(flavor, 2)} == {"small"}

            credentials = {"OS_CLIENT_CONFIG_FILE": str(cloud.write_clouds_file()), "OS_CLOUD": "admin"}
            with ours.start_command("rebalance", "--level", "--apply", **credentials) as applying:
                _, errors = applying.communicate(timeout=120)
            assert (applying.returncode, nova.show(second.id).host) == (0, "small"), errors
            large.instances, small.instances = {first.id: (20, 512)}, {second.id: (11, 512)}
            wait_for_cpu_load(ours, large=20 / 32, small=11 / 24)
            assert ours.rows("rebalance", "--level") == []
