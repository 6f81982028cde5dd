"""A real Prometheus scrapes two real routers, and runs the dashboard's queries and the alerts."""

import json
import re

import pytest

from harness.deployments import Deployment, host, request, shard, wait_until
from harness.monitoring import LISTEN, StatusClient, program
from harness.servers.prometheus import ETC, Prometheus

ROUTES = "[router]\nroutes = ssd\n[route:ssd]\nflavor = ssd\nshard = ssd\n"
# tests/nova/test_failover.py runs these panels' queries under Nova.
NOVA_PANELS = {"Age of the mirror", "Readable cells", "Placement"}


def zone(name, hosts):
    return {"name": name, "hosts": hosts, "metadata": {"availability_zone": name}}


@pytest.fixture(scope="module")
def cloud(tmp_path_factory, rabbitmq, postgresql):
    program("prometheus")
    folder = tmp_path_factory.mktemp("scraped")
    with Deployment(folder, postgresql.new_database(), rabbitmq.new_vhost(), LISTEN + ROUTES) as cloud:
        *cloud.routers, _, cloud.ssd_worker = cloud.start_all(routers=2, default=1, ssd=1)
        hosts = [host("a1"), host("a2", enabled=False), host("b1"), host("s1", 10)]
        aggregates = [zone("az1", ["a1", "a2"]), zone("az2", ["b1"]), shard("ssd", ["s1"])]
        cloud.client.report({"hosts": hosts, "aggregates": aggregates})
        ports = [StatusClient(cloud, router).port for router in cloud.routers]
        with Prometheus(ports) as cloud.prometheus:
            # A rate needs a sample from before the requests.
            counters = 'shardsched_requests_total{shard=~"default|ssd", result="placed"}'
            wait_until(lambda: len(cloud.prometheus.query(counters)) == 4, "a scrape of both routers")
            cloud.client.schedule(request("x", "y", vcpu=2, zone="az1"))
            cloud.client.schedule(request("z", vcpu=2, zone="az2"))
            yield cloud


def wait_for_alerts(cloud, *names):
    """Wait until exactly these alerts are active, and return their summaries."""
    wanted = {f"Shardsched{name}" for name in names}
    wait_until(lambda: cloud.prometheus.active_alerts().keys() == wanted, f"only the alerts {wanted}")
    return " ".join(summary for summaries in cloud.prometheus.active_alerts().values() for summary in summaries)


def test_the_dashboard_shows_the_fleet_once_although_two_routers_export_it(cloud):
    def shows_everything():
        panels = cloud.prometheus.dashboard()
        is_current = panels["Instances"] == {"": 3} and panels["Ready routers"] == {"": 2}
        return is_current and {title for title, shown in panels.items() if not shown} == NOVA_PANELS and panels

    panels = wait_until(shows_everything, "data in every panel")
    assert panels["Shards with no worker"] == panels["Sharding mistakes"] == panels["Not placed"] == {"": 0}
    assert panels["Placed"][""] > 0
    assert panels["Requests by result"].keys() == {"placed"}
    assert panels["Instances by zone"] == {"az1": 2, "az2": 1, "no zone": 0}
    assert panels["Hosts by zone"].items() >= {"az1": 2, "az1 disabled": 1, "az2": 1, "no zone": 1}.items()
    assert panels["Workers and waiting requests"].items() >= {"default workers": 1, "ssd workers": 1}.items()
    chosen = cloud.prometheus.dashboard(zone="az1|az2", shard="default", resource="VCPU")
    assert chosen["Use by zone"] == chosen["Use by zone, now"] == {"az1 VCPU": 4 / 16, "az2 VCPU": 2 / 8}
    assert chosen["Use by shard"] == {"default VCPU": 6 / 24}


def test_the_dashboards_variables_offer_the_fleets_values(cloud):
    offered = {}
    for variable in json.loads((ETC / "grafana-dashboard.json").read_text())["templating"]["list"][1:]:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        offered[variable["name"]] = cloud.prometheus.get(f"label/{label}/values", **{"match[]": metric})
    assert offered == {"shard": ["default", "ssd"], "zone": ["az1", "az2"], "resource": ["MEMORY_MB", "VCPU"]}


def test_alerts_follow_real_faults(cloud):
    wait_for_alerts(cloud)
    [group] = cloud.prometheus.get("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}

    cloud.client.schedule_many([request(name, vcpu=10, flavor={"name": "ssd"}) for name in ("fits", "refused")])
    assert "The shard ssd uses 100% of its VCPU" in wait_for_alerts(cloud, "ShardNearlyFull", "ManyRefusals")

    cloud.client.release(["fits"])
    cloud.ssd_worker.terminate()
    cloud.client.report({"hosts": [host("l")], "aggregates": [shard("lost", ["l"])]})
    summaries = wait_for_alerts(cloud, "ManyRefusals", "ShardHasNoWorker", "RouterNotReady", "ShardingMistake")
    assert "No worker serves the shard ssd" in summaries
    assert "<no value>" not in summaries

    for router in cloud.routers:
        router.kill()
    wait_for_alerts(cloud, "ManyRefusals", "NoRouter")
