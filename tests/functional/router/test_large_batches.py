"""A large batch is decided in order, also if it is sent early, loses a race or fails to commit."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from harness.deployments import host, hosts_of, request, wait_until
from shardsched.api import Placed, Refused
from shardsched.api.validation.requests import parse_request
from shardsched.db.ledger import Ledger
from shardsched.model.errors import Unreachable
from shardsched.router.dispatch import worker_chooser
from shardsched.router.router import Router
from shardsched.shards.local import LocalWorkers

BATCH = [request(f"vm-{number}", id=f"request-{number}") for number in range(40)]


@pytest.fixture
def cloud(deploy, database_url):
    cloud = deploy(database_url)
    cloud.client.report({"hosts": [host("a", 20), host("b", 15)]})
    return cloud


def before_first_claim(monkeypatch, action):
    claim, started = Ledger.claim, []

    def claim_after_the_action(*arguments):
        started.append(True)
        if len(started) == 1:
            action()
        return claim(*arguments)

    monkeypatch.setattr(Ledger, "claim", claim_after_the_action)


def assert_placed_as_answered(cloud, decisions, placed_count):
    assert Counter(map(type, decisions)) == {Placed: placed_count, Refused: len(BATCH) - placed_count}
    answered = {each.placements[0].instance: hosts_of(each)[0] for each in decisions if isinstance(each, Placed)}
    assert answered == {instance: where for instance, where in cloud.placed().items() if instance != "rival"}


def test_the_first_requests_fill_the_hosts(cloud):
    decisions = cloud.client.schedule_many(BATCH)
    assert_placed_as_answered(cloud, decisions, 35)
    assert all(isinstance(decision, Placed) for decision in decisions[:35])


def test_a_second_large_batch_is_sent_while_the_worker_has_the_first_but_a_third_waits(cloud, monkeypatch):
    monkeypatch.setattr(worker_chooser, "_LARGE_BATCH_REQUESTS", 10)
    monkeypatch.setattr(worker_chooser, "_SLOW_CALL_SECONDS", 1000)
    settings, may_commit = cloud.loaded.settings, threading.Event()
    before_first_claim(monkeypatch, may_commit.wait)
    schedule, sent = LocalWorkers.schedule, []
    monkeypatch.setattr(LocalWorkers, "schedule", lambda *arguments: sent.append(True) or schedule(*arguments))
    with (
        closing(LocalWorkers(cloud.ledger, settings)) as workers,
        closing(Router(settings.router, cloud.ledger, workers)) as router,
        ThreadPoolExecutor(4) as callers,
    ):
        queue, calls = router.dispatcher.queue_for("default"), []
        try:
            for first in range(0, len(BATCH), 10):
                calls.append(callers.submit(router.schedule, list(map(parse_request, BATCH[first : first + 10]))))
                wait_until(lambda: len(sent) >= min(len(calls), 2), "one of the first two batches to be sent")
            wait_until(lambda: queue.in_progress() == (20, 20, 4), "the other batches to wait")
            queue.dispatch()
            assert queue.in_progress().waiting == 20
        finally:
            may_commit.set()
        assert_placed_as_answered(cloud, [decision for call in calls for decision in call.result()], 35)


@pytest.mark.parametrize("repeated", [3, 30])
def test_a_repeated_request_keeps_its_host_and_takes_no_more_room(cloud, repeated):
    first = cloud.client.schedule(BATCH[repeated])
    decisions = cloud.client.schedule_many(BATCH)
    assert decisions[repeated] == first
    assert_placed_as_answered(cloud, decisions, 35)
    assert all(isinstance(decision, Placed) for decision in decisions[:35])


def test_plans_that_lose_a_race_are_decided_again(cloud, monkeypatch):
    before_first_claim(monkeypatch, lambda: cloud.client.adopt([request("rival", vcpu=18, host="a")]))
    assert_placed_as_answered(cloud, cloud.client.schedule_many(BATCH), 17)


def test_no_room_is_lost_when_the_transaction_fails(cloud, monkeypatch):
    def fail():
        raise Unreachable("the database is down")

    before_first_claim(monkeypatch, fail)
    decisions = cloud.client.schedule_many(BATCH)
    assert_placed_as_answered(cloud, decisions, 35)
    assert all(isinstance(decision, Placed) for decision in decisions[:35])
