import pytest

from harness.deployments import host, shard
from harness.queues import ROUTES

FLEET = {"hosts": [host(name) for name in "abg"], "aggregates": [shard("gpu", ["g"])]}


@pytest.fixture
def make(deploy):
    """Makes a deployment with no broker. Its hosts have 8 VCPU: a and b in the shard default, and g in gpu."""

    def make(config="", database_url=None, fleet=FLEET):
        cloud = deploy(database_url, config=ROUTES + config)
        cloud.client.report(fleet)
        return cloud

    return make
