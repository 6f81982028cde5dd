"""Quotas, moves and leases through real routers and workers."""

import signal

from harness.deployments import host, hosts_of, request, shard, wait_until
from harness.monitoring import LISTEN, StatusClient
from shardsched.api import ErrorCode

PROJECT = "<b>Shop"


def test_changes_and_a_reloaded_quota_show_on_the_status_server(deploy, mariadb, transport_url):
    cloud = deploy(mariadb.new_database(), transport_url, LISTEN)
    router, *_ = cloud.start_all(default=1, ssd=1)
    client, site = cloud.client, StatusClient(cloud, router)
    client.report({"hosts": [host("a"), host("b"), host("s")], "aggregates": [shard("ssd", ["s"])]})
    client.schedule_many([request("vm", vcpu=3, project=PROJECT), request("x", lease=600), request("y", lease=1)])

    cloud.configure(f"{LISTEN}[quota:{PROJECT}]\nlimits = VCPU:4, DISK_GB:0\n")
    router.send_signal(signal.SIGHUP)
    cloud.wait_for_log(router, "Reloaded the configuration")
    assert client.resize("vm", {"VCPU": 5}).error is ErrorCode.OVER_QUOTA
    assert hosts_of(client.move("vm", host="s", resources={"VCPU": 4})) == ["s"]

    wait_until(lambda: "y" not in cloud.placed(), "the lease to lapse")
    wait_until(lambda: (now := site.scrape()).total("lapsed_total") and now.total("leases") == 1, "fresh metrics")
    scrape = site.scrape()
    assert scrape.total("moves", shard="ssd") == scrape.total("changes_total", operation="move", result="placed") == 1
    assert scrape.total("oldest_move_seconds") > 0
    assert scrape.total("quota_used", project=PROJECT) == scrape.total("quota_limit", resource="VCPU") == 4
    page = site.fetch("/").text
    assert [text in page for text in ("&lt;b&gt;Shop", "4 / 4", "Not yet confirmed", PROJECT)] == [True] * 3 + [False]
    assert [hosts_of(each) for each in client.confirm(["vm"])] == [["s"]]
