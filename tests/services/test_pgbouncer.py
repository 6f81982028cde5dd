"""Tests the services on PostgreSQL behind PgBouncer in transaction mode, where connections share server sessions."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sqlalchemy as sa

from harness.deployments import host, hosts_of, request
from shardsched.api import Refused
from shardsched.db.sql.database import Database

TIMEOUTS = sa.select(*map(sa.func.current_setting, ("idle_in_transaction_session_timeout", "lock_timeout")))
each_driver = pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])


def new_database(pgbouncer, driver):
    return pgbouncer.new_database().replace("+psycopg:", f"+{driver}:")


@each_driver
def test_concurrent_requests_are_placed(deploy, pgbouncer, transport_url, driver):
    cloud = deploy(new_database(pgbouncer, driver), transport_url)
    processes = cloud.start_all(default=2)
    cloud.client.report({"hosts": [host(f"h{number}", vcpu=10) for number in range(4)]})
    with ThreadPoolExecutor(4) as pool:
        decisions = pool.map(cloud.client.schedule, (request(f"vm-{number}") for number in range(40)))
        assert all(map(hosts_of, decisions))
    assert isinstance(cloud.client.schedule(request("one-too-many")), Refused)
    assert not any("prepared statement" in process.log.read_text() for process in processes)


@each_driver
def test_each_transaction_has_its_own_timeouts_and_leaves_none_behind(pgbouncer, driver):
    def read_timeouts(connection):
        return tuple(connection.execute(TIMEOUTS).one())

    with closing(Database(new_database(pgbouncer, driver))) as database:
        for _ in range(2):
            assert database.write(read_timeouts) == ("3s", "10s")
            assert database.snapshot(read_timeouts) == database.write_long(read_timeouts) == ("1min", "10s")
            # Another client of PgBouncer, such as Nova, would get these sessions next.
            assert database.read(read_timeouts) == ("0", "0")
