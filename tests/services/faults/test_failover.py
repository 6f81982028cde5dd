"""Workers and routers that die, freeze or are told to stop in the middle of a request."""

import signal
import time

import pytest

from harness.deployments import host, hosts_of, request, wait_until
from harness.pausable import SteadyLoad, flavor_request, fleet, routes
from shardsched.api import ErrorCode, Placed, Refused
from shardsched.api.validation.requests import parse_request
from shardsched.db.claims.provisional import PROVISIONAL_SECONDS


@pytest.fixture(scope="module")
def shared(make_deployment):
    inventory = fleet("pair", "lone", "unmanned")
    inventory["hosts"].append(host("tiny", vcpu=1))
    inventory["aggregates"][0]["hosts"].append("tiny")
    with make_deployment(routes(pair=None, lone="pair", unmanned="pair"), inventory) as deployment:
        yield deployment


@pytest.fixture
def deployment(shared):
    shared.reset(routers=2, pair=2, lone=1)
    return shared


def on_pair(instance, **fields):
    return flavor_request("pair", instance, exclude=["tiny"], **fields)


def fill_tiny(deployment):
    """Fill the host by writing to the ledger directly, so that no process needs to be running."""
    assert hosts_of(deployment.ledger.adopt([parse_request(request("filler", host="tiny"))])[0]) == ["tiny"]


def test_a_killed_workers_request_goes_to_another(deployment):
    answer, pid = deployment.block_request(on_pair("survivor"))
    deployment.process(pid).kill()
    assert hosts_of(answer.result()) == [deployment.placed()["survivor"]]


def test_a_frozen_worker_loses_its_request_and_cannot_place_it_later(deployment):
    answer, pid = deployment.block_request(request("late", host="tiny", id="req-late"))
    fill_tiny(deployment)
    frozen = deployment.process(pid)
    frozen.send_signal(signal.SIGSTOP)
    assert isinstance(answer.result(), Refused)

    # The worker resumes with a plan that fits, well before the request's deadline.
    deployment.ledger.release(["filler"])
    deployment.open_gates()
    frozen.send_signal(signal.SIGCONT)
    wait_until(lambda: "req-late" in frozen.log.read_text() or "late" in deployment.placed(), "the worker to finish")
    assert "late" not in deployment.placed()


def test_a_shard_with_no_worker_falls_back_but_one_that_timed_out_does_not(deployment):
    assert deployment.client.schedule(flavor_request("unmanned", "fell-back", exclude=["tiny"])).shard == "pair"

    answer, pid = deployment.block_request(flavor_request("lone", "timed-out"))
    deployment.process(pid).send_signal(signal.SIGSTOP)
    assert (answer.result().error, answer.result().shard) == (ErrorCode.SHARD_UNAVAILABLE, "lone")
    assert "timed-out" not in deployment.placed()


def test_the_client_retries_when_its_router_is_killed(deployment):
    answer, pid = deployment.block_request(on_pair("asked-again"), "matcher")
    deployment.process(pid).kill()
    assert hosts_of(answer.result()) == [deployment.placed()["asked-again"]]


def test_a_frozen_routers_copy_of_a_refused_request_places_nothing(deployment):
    fill_tiny(deployment)
    answer, pid = deployment.block_request(request("refused", host="tiny", id="req-refused"), "matcher")
    frozen = deployment.process(pid)
    frozen.send_signal(signal.SIGSTOP)
    assert isinstance(answer.result(), Refused)

    deployment.ledger.release(["filler"])
    deployment.open_gates()
    frozen.send_signal(signal.SIGCONT)
    finish(frozen)
    assert "refused" not in deployment.placed()


def test_a_frozen_routers_copy_of_a_release_frees_nothing(deployment):
    names = ["again-1", "again-2"]
    deployment.client.schedule_many([on_pair(name) for name in names])
    frozen, _ = deployment.running("router")
    frozen.send_signal(signal.SIGSTOP)
    started = time.monotonic()
    # The broker distributes calls round-robin, so one of these two goes to the frozen router first.
    for name in names:
        assert deployment.client.release([name]).released == (name,)
    assert time.monotonic() - started > 3, "no call went to the frozen router"

    assert {type(each) for each in deployment.client.schedule_many([on_pair(name) for name in names])} == {Placed}
    frozen.send_signal(signal.SIGCONT)
    for _ in range(10):
        deployment.client.ping()
    finish(frozen)
    assert deployment.placed().keys() >= set(names)


def finish(process):
    """Resume and stop the process. Once it has exited, it can have no further effect."""
    process.terminate()
    assert process.wait(90) == 0


@pytest.mark.parametrize("plugin", ["filter", "matcher"], ids=["worker", "router"])
def test_sigterm_finishes_the_requests_in_progress(deployment, plugin):
    with SteadyLoad(deployment, on_pair):
        answer, pid = deployment.block_request(on_pair(f"in-hand-{plugin}"), plugin)
        stopping = deployment.process(pid)
        stopping.terminate()
        time.sleep(2)
        assert stopping.poll() is None
        assert not answer.done()
        deployment.open_gates()
        assert isinstance(answer.result(), Placed)
        assert stopping.wait(90) == 0


def test_a_worker_killed_during_a_bind_frees_the_capacity_and_another_places_the_request(deployment):
    def used():
        return sum(row.used["VCPU"] for row in deployment.ledger.hosts().items)

    before = used()
    answer, pid = deployment.block_request(on_pair("rebound", profile="binding"), "bind")
    assert (used(), "rebound" in deployment.placed()) == (before + 1, False)
    deployment.process(pid).kill()
    assert hosts_of(answer.result()) == [deployment.placed()["rebound"]]
    assert used() == before + 1


def test_a_bind_keeps_its_capacity_while_it_runs_and_a_stopping_worker_finishes_it(deployment):
    answer, pid = deployment.block_request(on_pair("patient", profile="binding"), "bind")
    deployment.process(pid).terminate()
    time.sleep(PROVISIONAL_SECONDS + 1)
    deployment.open_gates()
    assert hosts_of(answer.result()) == [deployment.placed()["patient"]]
    [visit] = deployment.client.why("patient")[-1].visits
    assert (visit.attempts, visit.resends, deployment.process(pid).wait(60)) == (1, 0, 0)
