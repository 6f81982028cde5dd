"""Tests that the work for one request is bounded, and that requests which were stored before a limit still work."""

import time
from types import SimpleNamespace

import pytest

from harness.deployments import host, hosts_of, request
from shardsched.api.validation.requests import parse_request
from shardsched.model import limits
from shardsched.model.requests.batching import count_that_fits_one_batch
from shardsched.model.requests.request import Request
from shardsched.rpc.protocol import BatchRequest
from shardsched.shards.worker import Worker

CLASSES = {f"CUSTOM_{number}": 1 for number in range(limits.RESOURCE_CLASSES)} | {"VCPU": 1}
SELECTOR = ",".join(f"!k{number}" for number in range(limits.SELECTOR_REQUIREMENTS + 1))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"resources": CLASSES}, "resources: 1,001 is over the limit of 1,000 resource classes"),
        ({"host_selector": SELECTOR}, "257 is over the limit of 256 requirements"),
        ({"anti_affinity": [{"selector": "a,b,c,d,e"}] * 52}, "260 is over the limit of 256 requirements"),
        (
            {"instances": list(map(str, range(2001))), "spread": [{"selector": "a", "over": "rack"}] * 50},
            "100,050 is over the limit of 100,000 rule checks (the number of instances times",
        ),
    ],
)
def test_a_request_over_a_limit_is_invalid(deploy, fields, cause):
    failure = deploy().client.schedule(request("vm") | fields)
    assert (failure.error, cause in failure.message) == ("invalid_request", True)


def test_what_was_stored_over_a_limit_still_loads_and_moves(deploy):
    cloud = deploy()
    daemon_set = {"name": "agent", "resources": CLASSES, "host_selector": SELECTOR}
    hosts = [{"name": name, "resources": dict.fromkeys(CLASSES, 8)} for name in "ab"]
    cloud.client.report({"hosts": hosts, "daemon_sets": [daemon_set]})
    assert cloud.client.report(cloud.ledger.dump()).changed == 0
    cloud.ledger.adopt([Request(("old",), CLASSES, "old", host="a", host_selector=SELECTOR)])
    cloud.ledger.queue.submit([Request(("queued",), CLASSES, "queued", host_selector=SELECTOR)], 60, 10)
    assert hosts_of(cloud.client.resize("old", {"VCPU": 2})) == ["a"]
    assert "over the limit of 1,000 resource classes" in cloud.client.resize("old", {"CUSTOM_NEW": 1}).message
    assert hosts_of(cloud.client.move("old")) == ["b"]
    assert cloud.client.outcome(["queued"])[0].status == "placed"


def test_a_worker_stops_in_the_middle_of_a_request_at_its_deadline(deploy, monkeypatch):
    cloud = deploy()
    cloud.client.report({"hosts": [host("a", vcpu=1000)]})
    worker = Worker("default", cloud.ledger, cloud.loaded.settings)
    epoch = cloud.ledger.workers.live_worker(worker.registration).epoch

    def schedule(name, seconds):
        instances = (f"{name}-{number}" for number in range(1000))
        batch = BatchRequest((parse_request(request(*instances)),), epoch, time.time() + 600, seconds_left=seconds)
        return worker.schedule(batch).decisions[0]

    # Each look at the clock takes a second, so the deadline passes after some instances have been given a host.
    with monkeypatch.context() as patch:
        ticks = iter(range(10**6))
        clock = SimpleNamespace(monotonic=lambda: time.monotonic() + next(ticks))
        patch.setattr("shardsched.shards.state.time_limit.time", clock)
        assert schedule("late", 100).error == "deadline_exceeded"
        assert next(ticks) <= 101
    assert hosts_of(schedule("next", 600)) == ["a"] * 1000
    worker.close()


def test_a_queued_request_that_runs_out_of_time_fails_alone(deploy, monkeypatch):
    cloud = deploy(config="[router]\ntimeout = 400")
    cloud.client.report({"hosts": [host("a", vcpu=2000)]})
    ticks = iter(range(10**6))
    clock = SimpleNamespace(monotonic=lambda: next(ticks))
    for module in ("state.time_limit", "queue.proposer"):
        monkeypatch.setattr(f"shardsched.shards.{module}.time", clock)
    slow = request(*(f"slow-{number}" for number in range(1000)), id="slow")
    cloud.client.submit([request("before"), slow, request("after")])
    assert "the deadline passed" in str(cloud.client.outcome(["slow"])[0])
    assert set(cloud.placed()) == {"before", "after"}


def test_a_batch_is_cut_by_the_bytes_that_it_sends_and_stores():
    def batch_size(text_bytes, instances):
        hints = {"notes": "x" * text_bytes}
        names = [tuple(f"{index}-{number}" for number in range(instances)) for index in range(10)]
        return count_that_fits_one_batch(Request(each, {"VCPU": 1}, hints=hints) for each in names)

    assert [batch_size(1000, 1), batch_size(900_000, 1), batch_size(20_000, 1000)] == [10, 2, 3]
