"""Tests the server with which a router in Nova mode joins and leaves the queue that it shares with nova-scheduler."""

import contextlib
import queue
from types import SimpleNamespace

import oslo_messaging
import pytest
from oslo_config import cfg

from harness.deployments import wait_until
from shardsched.rpc.queues import count_consumers
from shardsched.rpc.server import start_server


@contextlib.contextmanager
def connected(url):
    conf = cfg.ConfigOpts()
    conf([], default_config_files=[])
    transport = oslo_messaging.get_rpc_transport(conf, url=url)
    try:
        yield transport
    finally:
        transport.cleanup()


@contextlib.contextmanager
def standby_server(url):
    """Yield the server, and a queue of the texts that it receives."""
    received = queue.SimpleQueue()
    endpoint = SimpleNamespace(note=lambda _context, text: received.put(text))
    with connected(url) as transport:
        server = start_server(transport, "scheduler", ["router"], [endpoint], 1, "standby")
        try:
            yield server, received
        finally:
            server.stop()
            server.wait()


def test_a_priority_is_reported_only_once_the_broker_has_it(transport_url):
    with standby_server(transport_url) as (server, _), connected(transport_url) as observer:
        for priority, consumers in [(2, 1), (None, 0), (-1, 1), (2, 1), (None, 0)]:
            wait_until(lambda it=priority: server.set_priority(it), "the priority")
            assert count_consumers(observer, "scheduler") == consumers


@pytest.mark.timeout(400)
def test_a_call_waits_for_a_server_that_was_out_of_the_queue_when_the_broker_restarted(own_broker):
    urls = own_broker.new_vhost(), own_broker.new_vhost()
    with standby_server(urls[0]) as starting, standby_server(urls[1]) as stepped_back:
        for priority in (2, None):
            wait_until(lambda it=priority: stepped_back[0].set_priority(it), "the priority")
        own_broker.restart()
        for url, (server, received) in zip(urls, (starting, stepped_back), strict=True):
            with connected(url) as transport:
                wait_until(lambda: count_consumers(transport, "scheduler.router"), "the reconnection")
                client = oslo_messaging.get_rpc_client(transport, oslo_messaging.Target(topic="scheduler"))
                client.cast({}, "note", text="sent meanwhile")
                assert count_consumers(transport, "scheduler") == 0
            server.set_priority(2)
            assert received.get(timeout=30) == "sent meanwhile"
