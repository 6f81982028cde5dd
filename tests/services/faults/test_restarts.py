"""Tests a broker and a database that are down when the services start, and that restart while they run."""

import pytest
import sqlalchemy as sa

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


def test_a_lost_ledger_is_not_created_again_outside_nova_mode(deploy, mariadb, transport_url):
    cloud = deploy(mariadb.new_database(), transport_url, "[router]\ntimeout = 5", audited=False)
    service = cloud.start("serve")
    for line in ("Serving the topic", "Serving the shard"):
        cloud.wait_for_log(service, line)
    cloud.client.report({"hosts": [host("h1")]})
    name = sa.make_url(cloud.database_url).database
    for statement in (f"DROP DATABASE {name}", f"CREATE DATABASE {name}"):
        with sa.create_engine(mariadb.new_database(), poolclass=sa.NullPool).begin() as connection:
            connection.exec_driver_sql(statement)
    assert "has lost a table" in cloud.client.schedule(request("vm")).message
    with sa.create_engine(cloud.database_url, poolclass=sa.NullPool).connect() as connection:
        assert (sa.inspect(connection).get_table_names(), service.poll()) == ([], None)
