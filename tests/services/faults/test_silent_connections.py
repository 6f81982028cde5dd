"""Tests that running services and clients recover from connections that never answer again."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from oslo_config import cfg

from harness.deployments import host, hosts_of, request, wait_until
from harness.pausable import HUGE_VCPU, SteadyLoad
from harness.silent_proxy import SilentProxy
from shardsched.api import Client, Placed, Unreachable
from shardsched.rpc.transport import open_transport

QUICK_HEARTBEATS = "heartbeat_timeout_threshold=2"


def with_option(url, option):
    return f"{url}{'&' if '?' in url else '?'}{option}" if option else url


def start(deploy, database_url, transport_url):
    cloud = deploy(database_url, transport_url)
    processes = cloud.start_all(default=1)
    cloud.client.report({"hosts": [host("h1", vcpu=HUGE_VCPU)]})
    assert hosts_of(cloud.client.schedule(request("before")))
    return cloud, processes


def wait_until_placed(cloud, seconds):
    """The limit is the promise in docs/operations.md."""
    deadline = time.monotonic() + seconds
    wait_until(lambda: isinstance(cloud.client.schedule(request("after")), Placed), "a placement", seconds)
    assert time.monotonic() < deadline


@pytest.fixture
def proxy_to(request):
    def proxy_to(port):
        proxy = SilentProxy(port).__enter__()
        request.addfinalizer(proxy.__exit__)
        return proxy

    return proxy_to


@pytest.mark.slow
@pytest.mark.parametrize("server", ["mariadb", "postgresql", "pgbouncer"])
def test_services_replace_silent_database_connections(deploy, transport_url, request, proxy_to, server):
    url = request.getfixturevalue(server).new_database()
    proxy = proxy_to(sa.make_url(url).port)
    cloud, processes = start(deploy, proxy.url_for(url), transport_url)
    proxy.silence_open_connections()
    wait_until_placed(cloud, 15)
    for process in processes:
        cloud.wait_for_log(process, "that was silent for")
    # The audit must not use the proxy, which is closed before it.
    cloud.ledger = deploy(url).ledger


@pytest.mark.parametrize("option", [QUICK_HEARTBEATS, pytest.param("", marks=pytest.mark.slow, id="default")])
def test_silent_broker_connections_are_replaced(deploy, mariadb, rabbitmq, transport_url, proxy_to, option):
    proxy = proxy_to(rabbitmq.port)
    cloud, _ = start(deploy, mariadb.new_database(), with_option(proxy.url_for(transport_url), option))
    # A burst fills the pools of connections, each of which must be replaced.
    with ThreadPoolExecutor(16) as pool:
        assert all(map(hosts_of, pool.map(cloud.client.schedule, (request(f"vm-{number}") for number in range(64)))))
    proxy.silence_open_connections()
    wait_until_placed(cloud, 30)
    with SteadyLoad(cloud, request):
        pass
    cloud.client.close()


@pytest.mark.parametrize(("option", "seconds"), [("", 8), (QUICK_HEARTBEATS, 2)])
def test_the_heartbeat_timeout_is_short_unless_it_is_set(transport_url, option, seconds):
    conf = cfg.ConfigOpts()
    conf([], default_config_files=[])
    transport = open_transport(conf, with_option(transport_url, option))
    with transport._driver._get_connection() as pooled:
        assert pooled.connection.connection.get_heartbeat_interval() == seconds
    transport.cleanup()


@pytest.mark.slow
def test_the_broker_keeps_connections_that_are_never_idle(deploy, mariadb, transport_url):
    cloud, processes = start(deploy, mariadb.new_database(), with_option(transport_url, QUICK_HEARTBEATS))
    with SteadyLoad(cloud, request):
        time.sleep(12)
    assert not any("is unreachable" in process.log.read_text() for process in processes)


@pytest.mark.slow
def test_a_client_gives_up_on_a_frozen_broker_and_works_when_it_resumes(deploy, mariadb, own_broker):
    cloud, _ = start(deploy, mariadb.new_database(), own_broker.new_vhost())
    with Client(cloud.transport_url, timeout=5) as new, Client(cloud.transport_url, timeout=5) as connected:
        connected.ping()
        with own_broker.frozen(), ThreadPoolExecutor() as pool:
            for call in [pool.submit(client.release, ["before"]) for client in (new, connected)]:
                assert isinstance(call.exception(60), Unreachable)
        wait_until_placed(cloud, 30)
        connected.ping()
