"""The broker and the database, away when the services start and restarted under them."""

import pytest

from harness.deployments import host, hosts_of, request
from harness.stage import ROOMY, SteadyLoad


@pytest.mark.timeout(400)
def test_services_start_before_their_servers_and_ride_out_restarts(deploy, own_broker, own_postgresql):
    cloud = deploy(own_postgresql.new_database(), own_broker.new_vhost())
    own_broker.kill()
    own_postgresql.stop()
    router, worker = cloud.start("router"), cloud.start("worker", "--shard", "default")
    for process in (router, worker):
        cloud.wait_for_log(process, "Waiting: cannot reach the database")
    own_postgresql.start()
    for process in (router, worker):
        cloud.wait_for_log(process, "ECONNREFUSED")
    own_broker.start()
    for process in (router, worker):
        cloud.wait_for_log(process, "Serving the ")
    cloud.client.report({"hosts": [host("h1", vcpu=ROOMY)]})
    assert hosts_of(cloud.client.schedule(request("first"))) == ["h1"]

    with SteadyLoad(cloud, request) as load:
        for server in (own_postgresql, own_broker):
            server.restart()
            load.go_on()
    assert (router.poll(), worker.poll()) == (None, None)
