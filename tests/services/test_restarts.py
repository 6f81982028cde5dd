"""Tests a broker and a database that are down when the services start, and that restart while they run."""

import pytest

from harness.deployments import host, hosts_of, request
from harness.pausable import HUGE_VCPU, SteadyLoad

NO_BROKER, NO_DATABASE = "Connection failed", "Waiting: cannot reach the database"


@pytest.mark.timeout(400)
def test_services_start_before_their_servers_and_survive_restarts(own_broker, own_postgresql, deploy):
    cloud = deploy(own_postgresql.new_database(), own_broker.new_vhost())
    own_broker.kill()
    own_postgresql.stop()
    router, worker = cloud.start("router"), cloud.start("worker", "--shard", "default")
    # A router looks for the broker first, and a worker for the database. Each is made to wait for both.
    cloud.wait_for_log(router, NO_BROKER)
    cloud.wait_for_log(worker, NO_DATABASE)
    own_postgresql.start()
    cloud.wait_for_log(worker, NO_BROKER)
    own_postgresql.stop()
    own_broker.start()
    cloud.wait_for_log(router, NO_DATABASE)
    own_postgresql.start()
    for process in (router, worker):
        cloud.wait_for_log(process, "Serving the ")
    cloud.client.report({"hosts": [host("h1", vcpu=HUGE_VCPU)]})
    assert hosts_of(cloud.client.schedule(request("first"))) == ["h1"]

    with SteadyLoad(cloud, request) as load:
        for server in (own_postgresql, own_broker):
            server.restart()
            load.wait_for_replies()
    assert (router.poll(), worker.poll()) == (None, None)
