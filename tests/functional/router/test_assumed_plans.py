"""A worker decides a batch while the previous one commits, and its answers are as right as if it had waited."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager

import pytest

from harness.deployments import host, hosts_of, request, wait_until
from shardsched.api import Placed, Refused
from shardsched.api.validation.requests import parse_request
from shardsched.db.inventory import shard_view
from shardsched.db.ledger import Ledger
from shardsched.engine import Plugin
from shardsched.model import plugins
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
        self.decided_batches, self._responses = 0, []
        wait_for_turn = PlanCommitter.wait_for_turn

        def count_and_wait(committer):
            self.decided_batches += 1
            wait_for_turn(committer)

        monkeypatch.setattr(PlanCommitter, "wait_for_turn", count_and_wait)

    def send(self, requests, seconds=60, **fields):
        deadline = self.cloud.ledger.now() + seconds
        batch = BatchRequest(tuple(map(parse_request, requests)), 0, deadline, seconds_left=seconds, **fields)
        self._responses.append(self._pool.submit(self.worker.schedule, batch))
        return self._responses[-1]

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
            *others, wait_to_commit = arguments
            pause("its start")
            result = claim(*others, lambda: pause("its last statement") or wait_to_commit())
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
        for response in self._responses:
            response.result()
        self.worker.refresh_if_idle()
        stored, hosts = self.cloud.ledger.shard_view("default").refresh(), self.worker._state.hosts
        for node in stored.nodes:
            assert hosts.usage(hosts.row_of(node)) == stored.usage[node.id]
            assert hosts.images.on_node(node) == stored.node_images.get(node.id, {})
        assert [finding for finding in self.cloud.findings() if finding.level == "fault"] == []


@pytest.fixture
def one(monkeypatch, deploy, database_url):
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


def test_plans_that_need_only_capacity_are_not_decided_again_if_the_previous_batch_fails(one):
    with one.paused_commit(batch("first", 2), error=Unreachable("it is down")):
        second = one.decide(batch("second", 2))
    assert outcomes(second) == [Placed] * 2
    assert one.decided_batches == 2


def test_a_plan_that_needs_an_instance_of_a_failed_batch_is_not_committed(one):
    with one.paused_commit(batch("first", 2, **WEB), error=Unreachable("it is down")):
        second = one.decide(batch("second", 2, affinity=[{"selector": "app=web"}]))
    assert outcomes(second) == [Refused] * 2


def test_a_plan_is_not_counted_twice_just_after_its_commit(one):
    with one.paused_commit(batch("first", 2, host="a"), at="its end"):
        second = one.send(batch("second", 2, host="a"))
        assert not wait([second], timeout=0.2).done
    assert outcomes(second) == [Placed] * 2


def test_assumed_plans_stay_counted_when_their_nodes_are_read_again(one):
    with one.paused_commit(batch("first", 4, vcpu=2), at="its start") as first:
        one.cloud.client.adopt([request(f"running-on-{name}", host=name) for name in "abcd"])
        second = one.decide(batch("second", 5))
    assert outcomes(first) + outcomes(second) == [Placed] * 8 + [Refused]
    assert second.result().lost_races == 0


def test_a_batch_waits_for_the_commit_if_a_host_has_been_removed(one):
    rule = ONE_PER_HOST["a server group"]
    with one.paused_commit(batch("first", 4, **rule), at="its start") as first:
        one.cloud.client.remove(hosts=["a"])
        second = one.send(batch("second", 2, **rule))
        assert not wait([second], timeout=0.2).done
    assert Counter(outcomes(first) + outcomes(second)) == {Placed: 3, Refused: 3}


def test_a_commit_does_not_wait_while_the_next_batch_reloads_hosts(one, monkeypatch):
    read_shard, may_read = shard_view.read_shard, threading.Event()
    with one.paused_commit(batch("first", 2), at="its start") as first:
        one.cloud.client.report({"hosts": [host("e")]})
        monkeypatch.setattr(shard_view, "read_shard", lambda *arguments: may_read.wait() and read_shard(*arguments))
        second = one.send(batch("second", 2, host="e"))
        assert not wait([second], timeout=0.2).done
    try:
        assert first.result(timeout=60).decisions
    finally:
        may_read.set()
    assert outcomes(first) + outcomes(second) == [Placed] * 4


def test_a_batch_keeps_its_order_if_the_previous_batch_had_a_repeat(one):
    repeat = batch("first", 2, host="a")[:1]
    one.send(repeat).result()
    with one.paused_commit([*repeat, request("other", host="b")], at="its start"):
        second = one.decide([request("big", vcpu=3, host="a"), request("small", host="a")])
    assert outcomes(second) == [Placed, Refused]


@pytest.mark.parametrize("vcpu", [1, 3])
def test_a_repeat_of_the_batch_that_is_committing_gets_the_same_hosts(one, vcpu):
    with one.paused_commit(batch("first", 4, vcpu=vcpu)) as first:
        second = one.decide(batch("first", 4, vcpu=vcpu))
    assert outcomes(first) == [Placed] * 4
    assert second.result().decisions == first.result().decisions


def test_an_image_that_a_failed_batch_would_have_pulled_is_still_needed(one):
    one.cloud.client.report({"images": [{"name": "web", "size": {"x86_64": 10**9}}]})
    fields = {"image": {"name": "web"}, "host": "a"}
    with one.paused_commit(batch("first", 2, **fields), error=Unreachable("it is down")):
        second = one.decide(batch("second", 2, **fields))
    assert [len(decision.placements[0].needed_images) for decision in second.result().decisions] == [1, 0]


def test_a_plugin_that_a_reload_adds_reserves_once_for_two_copies_of_a_batch(one, monkeypatch):
    calls = []

    class Reserving(Plugin):
        def reserve(self, binding):
            calls.append(f"reserve {binding.request.id}")

        def unreserve(self, binding):
            calls.append(f"unreserve {binding.request.id}")

    monkeypatch.setitem(plugins.installed(plugins.PLUGINS).classes, "Reserving", Reserving)
    with one.paused_commit(batch("first", 2)):
        one.cloud.configure("[profile:reserving]\nplugins = Reserving\n")
        one.worker.reconfigure(one.cloud.loaded.settings)
        copies = [one.send(batch("second", 2, profile="reserving")) for _ in range(2)]
        assert not wait(copies, timeout=0.2).done
        assert calls == []
    assert outcomes(copies[0]) == outcomes(copies[1]) == [Placed] * 2
    assert calls == ["reserve second-0", "reserve second-1"]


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


def test_nothing_is_claimed_if_the_deadline_passes_while_the_commit_waits_for_a_reader(one):
    with ExitStack() as reading:
        with one.paused_commit(batch("first", 2), seconds=2) as first:
            reading.enter_context(one.worker._state.assumed.lock)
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
