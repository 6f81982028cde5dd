"""Tests calls and replies that are larger than the 16 MiB which the tests' broker accepts in one message."""

import base64
import random
import time
from concurrent.futures import ThreadPoolExecutor

import oslo_messaging
import psutil
import pytest
from oslo_config import cfg

from harness.deployments import Deployment, host, hosts_of, request, wait_until
from harness.servers.rabbitmq import MAX_MESSAGE_BYTES
from shardsched.api import InvalidInput
from shardsched.db.schema import message_parts
from shardsched.db.services.message_parts import RETENTION_SECONDS
from shardsched.model.errors import SchedulerError
from shardsched.rpc import large_messages

MEGABYTE = 10**6


def padding(size, seed=0):
    """Return text that compresses too badly to fit in one part."""
    return base64.b16encode(random.Random(seed).randbytes(size // 2)).decode()


def large_hosts():
    return [host(f"large-{number}", labels={"notes": padding(6 * MEGABYTE, number)}) for number in range(3)]


@pytest.fixture(scope="module")
def cloud(tmp_path_factory, rabbitmq, mariadb):
    with Deployment(tmp_path_factory.mktemp("large"), mariadb.new_database(), rabbitmq.new_vhost()) as cloud:
        cloud.start_all(routers=2, default=1)
        yield cloud
        assert not [process.log for process in cloud.processes if "did not reply" in process.log.read_text()]


@pytest.fixture(scope="module")
def bare_call(cloud):
    conf = cfg.ConfigOpts()
    conf([], default_config_files=[])
    transport = oslo_messaging.get_rpc_transport(conf, url=cloud.transport_url)
    target = oslo_messaging.Target(exchange="nova", topic="scheduler", namespace="shardsched", version="1.0")
    client = oslo_messaging.get_rpc_client(transport, target)
    yield lambda method, context=None, **arguments: client.call(context or {}, method, **arguments)
    transport.cleanup()


@pytest.fixture(autouse=True)
def _empty_fleet(cloud):
    yield
    cloud.client.release(list(cloud.placed()))
    cloud.client.remove([listed.name for listed in cloud.ledger.dump().hosts])


def test_a_large_report_is_all_or_none_and_its_hosts_can_be_listed(cloud, bare_call):
    hosts = large_hosts()
    with pytest.raises(InvalidInput, match=r"aggregates\[0\].hosts\[0\]: no host is named 'missing'"):
        cloud.client.report({"hosts": hosts, "aggregates": [{"name": "a", "hosts": ["missing"]}]})
    assert list(cloud.client.hosts()) == []
    assert cloud.client.report({"hosts": hosts}).changed == 3
    assert [row.labels for row in cloud.client.hosts()] == [listed["labels"] for listed in hosts]
    with pytest.raises(oslo_messaging.RemoteError, match=r"reply was not sent.* max_message_size is 16,777,216"):
        bare_call("hosts")
    assert bare_call("hosts", limit=1)["marker"] == "large-0"


def test_the_queue_places_a_request_whose_proposal_is_large(cloud):
    # A proposal has a copy of the chosen node for each instance.
    cloud.client.report({"hosts": [host("a", vcpu=200, labels={"notes": "x" * (MEGABYTE // 10)})]})
    cloud.client.submit([request(*(f"queued-{number}" for number in range(200)))])
    wait_until(lambda: len(cloud.placed()) == 200, "the queued request")


@pytest.mark.parametrize(
    ("count", "size"), [(20, 900_000), pytest.param(1000, 18_000, marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_schedule_many_takes_more_than_one_message_holds(cloud, count, size):
    cloud.client.report({"hosts": [host("a", vcpu=count - 1)]})
    requests = [request(f"many-{count}-{number}", hints={"notes": "x" * size}) for number in range(count)]
    *placed, last = cloud.client.schedule_many(requests)
    assert ([hosts_of(decision) for decision in placed], last.error) == ([["a"]] * (count - 1), "no_valid_host")


@pytest.mark.slow
def test_large_requests_of_many_callers_are_all_placed(cloud):
    cloud.client.report({"hosts": [host("a", vcpu=60)]})
    requests = [request(f"caller-{number}", hints={"notes": '"' * 450_000}) for number in range(60)]
    with ThreadPoolExecutor(60) as pool:
        assert list(map(hosts_of, pool.map(cloud.client.schedule, requests))) == [["a"]] * 60


@pytest.mark.slow
def test_a_request_that_stores_the_most_bytes_is_placed_and_listed(cloud):
    cloud.client.report({"hosts": [host("a", vcpu=70)]})
    instances = [f"stored-{number}" for number in range(70)]
    assert hosts_of(cloud.client.schedule(request(*instances, hints={"notes": "x" * 900_000}))) == ["a"] * 70
    assert len(list(cloud.client.allocations())) == 70


def test_a_release_of_many_long_names_is_answered(cloud):
    names = [f"{number:é>255}" for number in range(12_000)]
    assert cloud.client.release(iter(names)).unknown == tuple(names)


def test_a_message_that_the_broker_refuses_fails_and_is_not_sent_again(cloud, monkeypatch, caplog):
    monkeypatch.setattr(large_messages, "MAX_DIRECT_BYTES", 2 * MAX_MESSAGE_BYTES)
    with pytest.raises(InvalidInput, match=r"refused a message of 18,0\d\d,\d+ bytes.* max_message_size is 16,777,216"):
        cloud.client.report({"hosts": large_hosts()})
    assert caplog.text.count("Failed to publish message") == 1
    cloud.client.ping()


def test_parts_that_are_invalid_or_missing_give_an_error(bare_call):
    token = "0" * 32
    assert bare_call("put_part", token="../x", number=0, text="")["error"] == "invalid_request"
    assert bare_call("put_part", token=token, number=0, text="bm90IHpsaWI=") == {"status": "ok"}
    for count, cause in ((1, "cannot be read"), (2, "expired or was never stored")):
        reference = {"status": "stored", "token": token, "count": count}
        reply = bare_call("report", {"shardsched_parts": True}, shardsched_parts=reference)
        assert cause in reply["shardsched_parts"]["message"]


def test_the_clean_up_deletes_only_old_parts(cloud):
    parts = cloud.ledger.message_parts
    for token in ("old", "new"):
        parts.put_part(token, 0, "text")
    aged = message_parts.update().values(stored_at=time.time() - RETENTION_SECONDS - 60)
    cloud.run_sql(aged.where(message_parts.c.token == "old"))
    cloud.ledger.clean_up("default")
    assert parts.get_part("new", 0) == "text"
    with pytest.raises(SchedulerError, match="expired"):
        parts.get_part("old", 0)


def test_a_router_frees_each_calls_arguments_at_once(cloud, bare_call):
    # Arguments that were left to the garbage collector would pile up, because a long text counts as only one object.
    def routers_megabytes():
        return sum(psutil.Process(router.pid).memory_info().rss for router in cloud.processes[:2]) / MEGABYTE

    before = routers_megabytes()
    for _ in range(300):
        assert bare_call("why", id="x" * MEGABYTE)["error"] == "invalid_request"
    assert routers_megabytes() - before < 200
