"""Observes real routers and workers through the status server."""

import html
import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import yaml

from harness.deployments import Deployment, host, request, shard, wait_until
from harness.monitoring import LISTEN, StatusClient, program
from harness.servers import PostgreSQL
from shardsched.conf.loading import check_in_order
from shardsched.conf.parsing.sources import ConfigSource

ROOT = Path(__file__).parents[3]
ALERTS = ROOT / "etc" / "alerts.yaml"
ROUTES = "[router]\nroutes = ssd\n[route:ssd]\nflavor = ssd.*\nshard = ssd\nfallback = default\n"
HOSTILE = "<script>document.title='ran'</script><img src=x>\"'{{7*7}}"
SSD = {"name": "ssd.small"}
# tests/nova/test_stepping_back.py checks the alerts on these.
NOVA_METRICS = {"shardsched_placement_up", "shardsched_cell_up", "shardsched_mirror_age_seconds"}


@pytest.fixture(scope="module")
def cloud(tmp_path_factory, rabbitmq, postgresql):
    """A router, two workers of default and one of ssd, which has a file of its own. No route reaches `lost`."""
    folder = tmp_path_factory.mktemp("watched")
    with Deployment(folder, postgresql.new_database(), rabbitmq.new_vhost(), LISTEN + ROUTES) as cloud:
        (folder / "ssd.conf").write_text("[filter_scheduler]\nram_weight_multiplier = -7.5\n")
        ssd_worker = cloud.start("worker", "--shard", "ssd", "--config-file", str(folder / "ssd.conf"))
        cloud.router, *cloud.workers = cloud.start_all(default=2)
        cloud.wait_for_log(ssd_worker, "Serving the ")
        hosts = [host("a", 1000), host("b", 1000), host("s", 2), host("l")]
        fast = shard("ssd", ["s"], **{"conf:host_subset_size": "3"}) | {"name": HOSTILE}
        zone = {"name": "east", "hosts": ["a", "b"], "metadata": {"availability_zone": "<az1>"}}
        cloud.client.report({"hosts": hosts, "aggregates": [fast, shard("lost", ["l"]), zone]})
        cloud.site = StatusClient(cloud, cloud.router)
        with ThreadPoolExecutor(8) as callers:
            list(callers.map(cloud.client.schedule, [request(f"vm-{number}") for number in range(200)]))
        cloud.client.schedule(request("fell-back", vcpu=4, flavor=SSD))
        cloud.client.schedule(request(HOSTILE, id=HOSTILE, project=HOSTILE, resources={"CUSTOM_MADE_UP": 1}))
        cloud.client.schedule({"instances": []})
        assert cloud.client.why(HOSTILE)
        yield cloud


def test_metrics_add_up_over_the_workers(cloud):
    scrape = cloud.site.scrape()
    assert scrape.total("requests_total", shard="default", result="placed") == 201
    assert scrape.total("requests_total", result="no_valid_host") == 1
    assert scrape.total("requests_total", result="invalid_request") == 1
    assert scrape.total("request_duration_seconds_count") == 202
    assert scrape.total("fallbacks_total", shard="ssd") == 1
    placed = scrape.matching("attempts_total", shard="default", result="placed")
    assert [sample.value > 0 for sample in placed] == [True, True]
    assert sum(sample.value for sample in placed) == 201
    assert scrape.total("attempts_total", result="refused") == 2
    assert scrape.total("attempt_duration_seconds_count") == scrape.total("attempts_total")
    assert 0 < scrape.total("plugin_duration_seconds_count", plugin="RAMWeigher") < 20
    assert [sample.value for sample in scrape.matching("table_nodes", shard="default")] == [2, 2]
    assert scrape.total("resource_capacity", shard="default", resource="VCPU") == 2000
    assert scrape.total("resource_used", shard="default", resource="VCPU") == 204
    by_zone = {each.labels["zone"]: each.value for each in scrape.matching("zone_resource_capacity", resource="VCPU")}
    assert by_zone == {"<az1>": 2000, "": 10}
    assert scrape.total("zone_resource_used", zone="<az1>", resource="VCPU") == 204
    assert scrape.total("requests_waiting") == scrape.total("requests_in_hand") == 0
    [mistake] = (each.labels for each in scrape.matching("sharding_mistakes"))
    assert (mistake["kind"], mistake["subject"]) == ("unreached_shard", "lost")
    assert mistake["message"].startswith("no route reaches the shard lost")
    assert all(sample.name.startswith("shardsched_") for sample in scrape.samples)
    assert "MADE_UP" not in scrape.text


def test_alerts_and_the_manual_name_the_metrics_that_are_exported(cloud):
    # The metric of measured load has series only for a shard that uses load.
    cloud.client.report({"load": [{"host": next(cloud.client.hosts()).name, "cpus": 0, "memory_mb": 0}]})
    wait_until(lambda: cloud.site.scrape().matching("load_hosts"), "the metric of measured load")
    scrape, manual = cloud.site.scrape(), (ROOT / "docs" / "monitoring.md").read_text()
    labels_of = {}
    for sample in scrape.samples:
        labels_of.setdefault(sample.name, {"instance"}).update(sample.labels)
    results = {sample.labels["result"] for sample in scrape.matching("requests_total")}
    for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]:
        assert f"`{rule['alert']}`" in manual
        names = set(re.findall(r"shardsched_\w+", rule["expr"]))
        if names <= NOVA_METRICS:
            continue
        assert names <= labels_of.keys()
        grouped = {label for labels in re.findall(r"by \((.*?)\)", rule["expr"]) for label in labels.split(", ")}
        shown = set(re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"]))
        assert grouped | shown <= set().union(*(labels_of[name] for name in names))
        for wanted in re.findall(r'result=~?"(.*?)"', rule["expr"]):
            assert set(wanted.split("|")) <= results
    for family in re.findall(r"^# TYPE shardsched_(\w+)", scrape.text, re.MULTILINE):
        assert f"`{family}`" in manual


def test_promtool_accepts_the_metrics_and_sees_the_alerts_fire(cloud):
    promtool = program("promtool")
    for arguments, given in (
        (["check", "metrics"], cloud.site.scrape().text),
        (["check", "rules", ALERTS], ""),
        (["test", "rules", Path(__file__).with_name("alert_cases.yaml")], ""),
    ):
        ran = subprocess.run([promtool, *arguments], input=given, capture_output=True, text=True, check=False)
        assert ran.returncode == 0, ran.stdout + ran.stderr


def test_the_page_in_a_browser(cloud):
    page, console = cloud.site.browse("--dump-dom")
    assert console == [], "the browser blocked something"
    assert not re.search(r"<(script|img|link|iframe)\b", page)
    assert "<title>shardsched on " in page
    text = html.unescape(re.sub(r"<[^>]*>", "", page))
    assert text.count(HOSTILE) == 4, "as an instance, an id, a project, and in the message"
    assert f"aggregate {HOSTILE!r}" in text
    for part in ("204 / 2,000", "flavor = ssd.*", "ram_weight_multiplier = -7.5", "host_subset_size = 3"):
        assert part in text
    assert "no route reaches the shard lost" in text
    assert "no worker serves the shard lost; start shardsched worker --shard lost" in text
    [funnel] = re.findall(r'<table class="funnel">.*?</table>', page, re.DOTALL)
    assert re.findall(r'<rect x="[^"]*" width="([\d.]+)%"', funnel) == ["100.0", "0.0"]


def test_the_page_shows_capacity_and_use_by_zone(cloud):
    zones = cloud.site.section("zones")
    assert "<az1> 2 201 204 / 2,000 10%" in zones
    assert "in no zone 2 0 0 / 10 0%" in zones


def test_the_page_finds_a_request_by_its_id_or_its_instance(cloud):
    [account] = cloud.client.why("fell-back")
    for name in ("fell-back", f" {account.request_id} "):
        found = cloud.site.section("found", id=name)
        assert f"fell-back went to {account.decision.placements[0].host}" in found
        assert "Shards ssd, then default" in found
        assert account.visits[0].message in found
    refused = cloud.site.section("found", id=HOSTILE)
    assert f"History of {HOSTILE}" in refused
    assert (refused.count("no_valid_host"), refused.count("no host in shard default")) == (1, 1)
    assert "No request or instance has this id" in cloud.site.section("found", id="%")
    assert "This is not an id" in cloud.site.section("found", id="a\0b")


def test_the_status_server_is_read_only_and_shows_no_credentials(cloud):
    site = cloud.site
    assert (site.fetch("/healthz").status, site.fetch("/healthz").text) == (200, "ok\n")
    assert [site.fetch("/", method).status for method in ("HEAD", "POST", "PUT", "DELETE")] == [200, 405, 405, 405]
    assert site.fetch("/page.css").status == 404
    page = site.fetch("/")
    assert page.headers["Content-Security-Policy"].startswith("default-src 'none'; style-src 'sha256-")
    assert "://" not in page.text


def test_an_idle_connection_delays_no_other(cloud):
    with socket.create_connection(("127.0.0.1", cloud.site.port)) as silent:
        assert cloud.site.fetch("/healthz").status == 200
        silent.setblocking(False)
        with pytest.raises(BlockingIOError):
            silent.recv(1)


@pytest.mark.parametrize("command", ["router", "serve"])
def test_a_port_in_use_is_a_clear_error(cloud, command):
    process = cloud.start(command, env={"OS_STATUS__LISTEN": f"127.0.0.1:{cloud.site.port}"})
    assert process.wait(60) == 2
    assert "[status] listen: cannot listen on 127.0.0.1" in process.log.read_text()
    assert "Traceback" not in process.log.read_text()


def test_a_second_router_is_listed_and_compared_and_has_no_listener_unless_asked(cloud):
    def status():
        return subprocess.run(cloud.command("status"), capture_output=True, text=True, check=True)

    other = cloud.start("router", env={"OS_STATUS__LISTEN": "", "OS_ROUTER__TIMEOUT": "9"})
    cloud.wait_for_log(other, "Serving the ")
    assert not [each for each in psutil.Process(other.pid).net_connections() if each.status == psutil.CONN_LISTEN]
    ran = status()
    assert f"(pid {other.pid})" in ran.stdout
    assert "the routers have different settings: timeout is 50.0 on" in ran.stderr
    other.terminate()
    assert other.wait(60) == 0
    assert "different" not in status().stderr


def test_a_frozen_worker_costs_only_its_own_series(cloud):
    cloud.workers[0].send_signal(signal.SIGSTOP)
    try:
        scrape = wait_until(lambda: len((it := cloud.site.scrape()).matching("table_nodes")) < 3 and it, "a gap")
    finally:
        cloud.workers[0].send_signal(signal.SIGCONT)
    assert sorted(sample.labels["shard"] for sample in scrape.matching("table_nodes")) == ["default", "ssd"]
    assert scrape.total("worker_up") == 2
    wait_until(lambda: cloud.site.scrape().total("worker_up") == 3, "the worker to be back")


def test_the_status_server_follows_a_reload_and_reports_a_database_outage(deploy, transport_url):
    with PostgreSQL() as server:
        cloud = deploy(server.new_database(), transport_url, LISTEN, audited=False)
        router, _worker = cloud.start_all(default=1)
        site = StatusClient(cloud, router)
        cloud.configure(LISTEN + ROUTES)
        router.send_signal(signal.SIGHUP)
        wait_until(lambda: site.scrape().matching("sharding_mistakes", subject="ssd"), "the new route")
        wait_until(lambda: site.fetch("/readyz").status == 200, "readiness")
        cloud.client.report({"hosts": [host("s")], "aggregates": [shard("ssd", ["s"])]})
        wait_until(lambda: site.fetch("/readyz").text == "no worker serves ssd\n", "a shard without a worker")
        assert (site.fetch("/readyz").status, site.fetch("/healthz").status) == (503, 200)
        server.stop()
        wait_until(lambda: site.fetch("/healthz").status == 503, "ill health")
        scrape = site.scrape()
        assert (scrape.total("database_up"), scrape.total("broker_up")) == (0, 1)
        assert "the database does not answer" in site.fetch("/").text


@pytest.mark.parametrize(
    ("text", "address"),
    [("[::1]:80", ("::1", 80)), ("localhost:9", ("localhost", 9)), ("9464", None), (":80", None), ("a:70000", None)],
)
def test_the_address_is_checked_with_the_configuration(tmp_path, text, address):
    (file := tmp_path / "shardsched.conf").write_text(f"[status]\nlisten = {text}\n")
    loaded, problems = check_in_order([ConfigSource(str(file))])
    assert (loaded and loaded.settings.status_listen) == address
    assert ["expected HOST:PORT" in problem.message for problem in problems] == ([] if address else [True])
