"""A plan's translation of many specs reads each instance's host once."""

from harness.deployments import host, request
from shardsched.adapters.nova.mirror.cloud_lookups import CachedHostsCloud


def test_each_instance_is_read_once_even_if_it_has_no_host(deploy):
    deployment = deploy()
    deployment.client.report({"hosts": [host("a")]})
    deployment.client.schedule(request("first", "second"))
    cloud = CachedHostsCloud(deployment.ledger)
    assert cloud.hosts_of(["first", "late"]) == {"first": "a"}
    deployment.client.release(["first"])
    deployment.client.schedule(request("late"))
    assert cloud.hosts_of(["first", "second", "late"]) == {"first": "a", "second": "a"}
