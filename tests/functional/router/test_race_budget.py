"""A shard whose workers lose many races gets one worker at a time, until it has made up for them."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from harness.deployments import host, request, wait_until
from shardsched.api import Placed
from shardsched.api.validation.requests import parse_request
from shardsched.db.ledger import Ledger
from shardsched.router.dispatch import worker_chooser
from shardsched.router.router import Router
from shardsched.shards.worker import Worker

LOST_RACES = 20


class TwoWorkers:
    """Two real workers of one shard. While `gate` is closed, the calls to them stay open."""

    def __init__(self, cloud):
        self._ledger = cloud.ledger
        workers = [Worker("default", cloud.ledger, cloud.loaded.settings) for _ in range(2)]
        self._by_name = {worker.registration.name: worker for worker in workers}
        self.gate, self.called = threading.Event(), []
        self.gate.set()

    def list_workers(self, _needed_shards):
        live = self._ledger.workers.list_live()
        registrations = (worker.registration for worker in self._by_name.values())
        return live._replace(workers=tuple(map(self._ledger.workers.live_worker, registrations)))

    def schedule(self, worker, batch, _timeout):
        self.called.append(worker.name)
        self.gate.wait()
        return self._by_name[worker.name].schedule(batch)

    def close(self):
        for worker in self._by_name.values():
            worker.close()


class Shard:
    def __init__(self, cloud, workers, router):
        self._cloud, self._workers, self._router, self._numbers = cloud, workers, router, itertools.count()

    def place(self, count):
        sent = [parse_request(request(f"vm-{next(self._numbers)}")) for _ in range(count)]
        assert {type(decision) for decision in self._router.schedule(sent)} == {Placed}

    def lose_races(self):
        """Place requests while a rival fills the host that their worker has chosen."""
        claim, rivals = Ledger.claim, [request("rival", vcpu=5000, host="large")]

        def claim_after_a_rival(*arguments, **options):
            if rivals:
                self._cloud.client.adopt([rivals.pop()])
            return claim(*arguments, **options)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Ledger, "claim", claim_after_a_rival)
            self.place(LOST_RACES)

    def workers_used_by_two_callers(self):
        queue, workers = self._router.dispatcher.queue_for("default"), self._workers
        workers.gate.clear()
        workers.called.clear()
        with ThreadPoolExecutor(2) as pool:
            try:
                calls = [pool.submit(self.place, 1)]
                wait_until(lambda: workers.called, "the first call")
                calls.append(pool.submit(self.place, 1))
                wait_until(lambda: sum(queue.in_progress()[:2]) == 2, "the second call")
                queue.dispatch()
                in_flight = queue.in_progress().in_flight
            finally:
                workers.gate.set()
        assert [call.result() for call in calls] == [None, None]
        return in_flight


@pytest.fixture
def shard(deploy, monkeypatch):
    monkeypatch.setattr(worker_chooser, "_SLOW_CALL_SECONDS", 1000)
    cloud = deploy()
    cloud.client.report({"hosts": [host("large", 5000), host("small", 1000)]})
    with (
        closing(TwoWorkers(cloud)) as workers,
        closing(Router(cloud.loaded.settings.router, cloud.ledger, workers)) as router,
    ):
        yield Shard(cloud, workers, router)


def test_a_shard_uses_one_worker_after_lost_races_and_both_again_later(shard):
    assert shard.workers_used_by_two_callers() == 2
    shard.lose_races()
    assert shard.workers_used_by_two_callers() == 1
    shard.place(400)
    assert shard.workers_used_by_two_callers() == 2


def test_a_worker_that_does_not_answer_does_not_keep_batches_from_the_other(shard, monkeypatch):
    shard.lose_races()
    monkeypatch.setattr(worker_chooser, "_SLOW_CALL_SECONDS", 1e-9)
    assert shard.workers_used_by_two_callers() == 2
