"""A worker decides a batch while the previous one commits, and its answers are as right as if it had waited."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager

import pytest

from harness.deployments import host, hosts_of, request, wait_until
from shardsched.api import Placed, Refused
from shardsched.api.validation.requests import parse_request
from shardsched.db.ledger import Ledger
from shardsched.model.errors import Unreachable
from shardsched.rpc.protocol import BatchRequest
from shardsched.shards.jobs.plan_committer import PlanCommitter
from shardsched.shards.worker import Worker


class OneWorker:
    """Sends batches straight to a worker, each on its own thread."""

    def __init__(self, cloud, monkeypatch, pool):
        self.cloud, self._monkeypatch, self._pool = cloud, monkeypatch, pool
        self.worker = Worker("default", cloud.ledger, cloud.loaded.settings)
        self.worker.explain(parse_request(request("builds-the-plugins")))
        self.decided_batches = 0
        commit = PlanCommitter.commit

        def count_and_commit(*arguments):
            self.decided_batches += 1
            commit(*arguments)

        monkeypatch.setattr(PlanCommitter, "commit", count_and_commit)

    def send(self, requests, seconds=60, **fields):
        deadline = self.cloud.ledger.now() + seconds
        batch = BatchRequest(tuple(map(parse_request, requests)), 0, deadline, seconds_left=seconds, **fields)
        return self._pool.submit(self.worker.schedule, batch)

    def decide(self, requests, **fields):
        """Send a batch, and wait until it is decided. Return the future of its response."""
        before = self.decided_batches
        response = self.send(requests, **fields)
        wait_until(lambda: self.decided_batches > before, "the batch to be decided")
        return response

    @contextmanager
    def paused_commit(self, requests, at="its last statement", error=None, **fields):
        """Send a batch, and pause its transaction while the block runs. Yield the future of its response."""
        claim, has_paused, may_go_on = Ledger.claim, threading.Event(), threading.Event()

        def pause(point):
            if point == at and not has_paused.is_set():
                has_paused.set()
                may_go_on.wait()
                if error:
                    raise error

        def claim_with_a_pause(*arguments):
            *others, before_commit = arguments
            pause("its start")
            result = claim(*others, lambda: pause("its last statement") or before_commit())
            pause("its end")
            return result

        self._monkeypatch.setattr(Ledger, "claim", claim_with_a_pause)
        try:
            response = self.send(requests, **fields)
            assert has_paused.wait(60)
            yield response
        finally:
            may_go_on.set()

    def assert_table_equals_ledger(self):
        self.worker.refresh_if_idle()
        stored, hosts = self.cloud.ledger.shard_view("default").refresh(), self.worker._state.hosts
        for node in stored.nodes:
            assert hosts.usage(hosts.row_of(node)) == stored.usage[node.id]
            assert hosts.images.on_node(node) == stored.node_images.get(node.id, {})
        assert [finding for finding in self.cloud.findings() if finding.level == "fault"] == []


@pytest.fixture
def one(deploy, database_url, monkeypatch):
    cloud = deploy(database_url)
    cloud.client.report({"hosts": [host(name, 4, labels={"rack": name}) for name in "abcd"]})
    with ThreadPoolExecutor(4) as pool:
        one = OneWorker(cloud, monkeypatch, pool)
        with closing(one.worker):
            yield one
            one.assert_table_equals_ledger()


def batch(prefix, count, **fields):
    return [request(f"{prefix}-{number}", id=f"{prefix}-{number}", **fields) for number in range(count)]


def outcomes(response):
    return [type(decision) for decision in response.result().decisions]


WEB = {"labels": {"app": "web"}}
# Each of these lets a host take one instance, so that four fit.
ONE_PER_HOST = {
    "capacity": {"vcpu": 3},
    "a server group": {"group": {"name": "web", "policy": "anti-affinity"}},
    "a server group over racks": {"group": {"name": "db", "policy": "anti-affinity", "over": "rack"}},
    "anti-affinity": WEB | {"anti_affinity": [{"selector": "app=web"}]},
    "spread": WEB | {"spread": [{"over": "rack", "selector": "app=web", "min_domains": 5}]},
}


@pytest.mark.parametrize("rule", ONE_PER_HOST)
def test_a_batch_counts_the_plans_of_the_batch_that_is_committing(one, rule):
    with one.paused_commit(batch("first", 2, **ONE_PER_HOST[rule])) as first:
        second = one.decide(batch("second", 3, **ONE_PER_HOST[rule]))
        assert not second.done()
    assert outcomes(first) + outcomes(second) == [Placed] * 4 + [Refused]
    assert second.result().lost_races == 0


def test_a_batch_counts_the_quota_of_the_batch_that_is_committing(one):
    quotas = {"blue": {"VCPU": 4}}
    with one.paused_commit(batch("first", 2, project="blue"), quotas=quotas) as first:
        second = one.decide(batch("second", 3, project="blue"), quotas=quotas)
    assert outcomes(first) + outcomes(second) == [Placed] * 4 + [Refused]
    assert second.result().lost_races == 0


@pytest.mark.parametrize("rule", ONE_PER_HOST)
def test_a_refusal_is_decided_again_if_the_previous_batch_fails_to_commit(one, rule):
    with one.paused_commit(batch("first", 4, **ONE_PER_HOST[rule]), error=Unreachable("it is down")) as first:
        second = one.decide(batch("second", 4, **ONE_PER_HOST[rule]))
    assert first.result().decisions == [None] * 4
    assert outcomes(second) == [Placed] * 4


def test_a_plan_that_needs_an_instance_of_a_failed_batch_is_not_committed(one):
    with one.paused_commit(batch("first", 2, **WEB), error=Unreachable("it is down")):
        second = one.decide(batch("second", 2, affinity=[{"selector": "app=web"}]))
    assert outcomes(second) == [Refused] * 2


def test_a_plan_is_not_counted_twice_just_after_its_commit(one):
    with one.paused_commit(batch("first", 2, host="a"), at="its end"):
        second = one.send(batch("second", 2, host="a"))
        assert wait([second], timeout=0.2).not_done
    assert outcomes(second) == [Placed] * 2


def test_assumed_plans_stay_counted_when_their_nodes_are_read_again(one):
    with one.paused_commit(batch("first", 4, vcpu=2), at="its start") as first:
        one.cloud.client.adopt([request(f"running-on-{name}", host=name) for name in "abcd"])
        second = one.decide(batch("second", 5))
    assert outcomes(first) + outcomes(second) == [Placed] * 8 + [Refused]
    assert second.result().lost_races == 0


def test_a_host_may_be_removed_while_a_plan_for_it_is_assumed(one):
    rule = ONE_PER_HOST["a server group"]
    with one.paused_commit(batch("first", 4, **rule), at="its start") as first:
        one.cloud.client.remove(hosts=["a"])
        second = one.decide(batch("second", 2, **rule))
    assert Counter(outcomes(first) + outcomes(second)) == {Placed: 3, Refused: 3}


@pytest.mark.parametrize("vcpu", [1, 3])
def test_a_repeat_of_the_batch_that_is_committing_gets_the_same_hosts(one, vcpu):
    with one.paused_commit(batch("first", 4, vcpu=vcpu)) as first:
        second = one.decide(batch("first", 4, vcpu=vcpu))
    assert outcomes(first) == [Placed] * 4
    assert second.result().decisions == first.result().decisions


def test_the_image_pulls_of_a_failed_batch_are_forgotten(one):
    one.cloud.client.report({"images": [{"name": "web", "size": {"x86_64": 10**9}}]})
    with one.paused_commit(batch("first", 2, image={"name": "web"}), error=Unreachable("it is down")) as first:
        hosts = one.worker._state.hosts
        assert any(hosts.images.on_node(node) for node in hosts.nodes)
    first.result()
    one.worker.refresh_if_idle()
    assert not any(hosts.images.on_node(node) for node in hosts.nodes)


def test_a_third_batch_is_not_decided_until_the_first_has_committed(one):
    with one.paused_commit(batch("first", 2)):
        one.decide(batch("second", 2))
        third = one.send(batch("third", 2))
        time.sleep(0.2)
        assert one.decided_batches == 2
    assert outcomes(third) == [Placed] * 2


def test_a_worker_is_busy_for_as_long_as_a_commit_lasts(one):
    with one.paused_commit(batch("first", 2)) as first:
        wait_until(lambda: one.worker.busy_seconds > 0.1, "the worker to count as busy")
    first.result()
    assert one.worker.busy_seconds == 0


def test_nothing_is_claimed_if_the_deadline_passes_after_the_last_statement(one):
    with one.paused_commit(batch("first", 2), seconds=2) as first:
        time.sleep(2)
    assert first.result().decisions == [None] * 2
    assert one.cloud.placed() == {}


def test_concurrent_batches_and_releases_leave_the_table_equal_to_the_ledger(one):
    rng, placed = random.Random(0), {}
    for number in range(15):
        rules = [rng.choice([{}, *ONE_PER_HOST.values()]) | {"project": f"p{rng.randrange(2)}"} for _ in range(3)]
        responses = [one.send(batch(f"{number}-{n}", rng.randint(1, 4), **rule)) for n, rule in enumerate(rules)]
        leaving = rng.sample(sorted(placed), len(placed) // 2)
        one.cloud.client.release(leaving)
        placed = {instance: where for instance, where in placed.items() if instance not in leaving}
        for decision in (decision for response in responses for decision in response.result().decisions):
            assert isinstance(decision, Placed | Refused)
            if isinstance(decision, Placed):
                [placed[decision.placements[0].instance]] = hosts_of(decision)
        one.assert_table_equals_ledger()
    assert placed == one.cloud.placed() != {}
