"""Workers and routers that die, freeze or are told to stop in the middle of a request."""

import signal
import time

import pytest

from harness.deployments import host, hosts_of, request, wait_until
from harness.stage import SteadyLoad, fleet, routes, to
from shardsched.api import ErrorCode, Placed, Refused
from shardsched.api.validation.requests import parse_request
from shardsched.db.claims.provisional import PROVISIONAL_SECONDS


@pytest.fixture(scope="module")
def shared(make_stage):
    inventory = fleet("pair", "lone", "unmanned")
    inventory["hosts"].append(host("tiny", vcpu=1))
    inventory["aggregates"][0]["hosts"].append("tiny")
    with make_stage(routes(pair=None, lone="pair", unmanned="pair"), inventory) as stage:
        yield stage


@pytest.fixture
def stage(shared):
    shared.reset(routers=2, pair=2, lone=1)
    return shared


def on_pair(instance, **fields):
    return to("pair", instance, exclude=["tiny"], **fields)


def fill_tiny(stage):
    """Straight into the ledger, so that no process has to be awake for it."""
    assert hosts_of(stage.ledger.adopt([parse_request(request("filler", host="tiny"))])[0]) == ["tiny"]


def test_a_killed_workers_request_goes_to_another(stage):
    answer, pid = stage.hold(on_pair("survivor"))
    stage.process(pid).kill()
    assert hosts_of(answer.result()) == [stage.placed()["survivor"]]


def test_a_frozen_worker_loses_its_request_and_cannot_place_it_late(stage):
    answer, pid = stage.hold(request("late", host="tiny", id="req-late"))
    fill_tiny(stage)
    frozen = stage.process(pid)
    frozen.send_signal(signal.SIGSTOP)
    assert isinstance(answer.result(), Refused)

    # It wakes with a plan that fits, well before the request's deadline.
    stage.ledger.release(["filler"])
    stage.open_gates()
    frozen.send_signal(signal.SIGCONT)
    wait_until(lambda: "req-late" in frozen.log.read_text() or "late" in stage.placed(), "the worker to finish")
    assert "late" not in stage.placed()


def test_a_shard_with_no_worker_falls_back_but_one_that_timed_out_does_not(stage):
    assert stage.client.schedule(to("unmanned", "fell-back", exclude=["tiny"])).shard == "pair"

    answer, pid = stage.hold(to("lone", "timed-out"))
    stage.process(pid).send_signal(signal.SIGSTOP)
    assert (answer.result().error, answer.result().shard) == (ErrorCode.SHARD_UNAVAILABLE, "lone")
    assert "timed-out" not in stage.placed()


def test_the_client_asks_again_when_its_router_is_killed(stage):
    answer, pid = stage.hold(on_pair("asked-again"), "matcher")
    stage.process(pid).kill()
    assert hosts_of(answer.result()) == [stage.placed()["asked-again"]]


def test_a_frozen_routers_copy_of_a_refused_request_places_nothing(stage):
    fill_tiny(stage)
    answer, pid = stage.hold(request("refused", host="tiny", id="req-refused"), "matcher")
    frozen = stage.process(pid)
    frozen.send_signal(signal.SIGSTOP)
    assert isinstance(answer.result(), Refused)

    stage.ledger.release(["filler"])
    stage.open_gates()
    frozen.send_signal(signal.SIGCONT)
    finish(frozen)
    assert "refused" not in stage.placed()


def test_a_frozen_routers_copy_of_a_release_frees_nothing(stage):
    names = ["again-1", "again-2"]
    stage.client.schedule_many([on_pair(name) for name in names])
    frozen, _ = stage.running("router")
    frozen.send_signal(signal.SIGSTOP)
    started = time.monotonic()
    # The broker deals calls to the routers in turn, so one of these two goes to the frozen one first.
    for name in names:
        assert stage.client.release([name]).released == (name,)
    assert time.monotonic() - started > 3, "no call went to the frozen router"

    assert {type(each) for each in stage.client.schedule_many([on_pair(name) for name in names])} == {Placed}
    frozen.send_signal(signal.SIGCONT)
    for _ in range(10):
        stage.client.ping()
    finish(frozen)
    assert stage.placed().keys() >= set(names)


def finish(process):
    """Once it has ended, it has done all that it was ever going to."""
    process.terminate()
    assert process.wait(90) == 0


@pytest.mark.parametrize("plugin", ["filter", "matcher"], ids=["worker", "router"])
def test_sigterm_finishes_the_work_in_hand(stage, plugin):
    with SteadyLoad(stage, on_pair):
        answer, pid = stage.hold(on_pair(f"in-hand-{plugin}"), plugin)
        stopping = stage.process(pid)
        stopping.terminate()
        time.sleep(2)
        assert stopping.poll() is None
        assert not answer.done()
        stage.open_gates()
        assert isinstance(answer.result(), Placed)
        assert stopping.wait(90) == 0


def test_a_worker_that_is_killed_in_a_bind_frees_the_room_and_another_places_the_request(stage):
    def used():
        return sum(row.used["VCPU"] for row in stage.ledger.hosts().items)

    before = used()
    answer, pid = stage.hold(on_pair("rebound", profile="binding"), "bind")
    assert (used(), "rebound" in stage.placed()) == (before + 1, False)
    stage.process(pid).kill()
    assert hosts_of(answer.result()) == [stage.placed()["rebound"]]
    assert used() == before + 1


def test_a_bind_keeps_its_room_for_as_long_as_it_runs_and_a_stopping_worker_sees_it_through(stage):
    answer, pid = stage.hold(on_pair("patient", profile="binding"), "bind")
    stage.process(pid).terminate()
    time.sleep(PROVISIONAL_SECONDS + 1)
    stage.open_gates()
    assert hosts_of(answer.result()) == [stage.placed()["patient"]]
    [visit] = stage.client.why("patient")[-1].visits
    assert (visit.attempts, visit.resends, stage.process(pid).wait(60)) == (1, 0, 0)
