"""Tests what the history and the metrics report after failures between a real router and a real worker."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from harness.deployments import host, hosts_of, request, wait_until
from shardsched.api import ErrorCode, Unreachable
from shardsched.api.validation.requests import parse_request
from shardsched.router.router import Router
from shardsched.shards.local import LocalWorkers


@pytest.fixture
def parts(deploy):
    cloud = deploy()
    cloud.client.report({"hosts": [host("large", 8), host("small", 4)]})
    ledger, settings = cloud.ledger, cloud.loaded.settings
    with (
        closing(LocalWorkers(ledger, settings)) as workers,
        closing(Router(settings.router, ledger, workers)) as router,
    ):
        yield SimpleNamespace(client=cloud.client, ledger=ledger, workers=workers, router=router)


def before_next_call(owner, method, mishap):
    def interrupted(*arguments):
        delattr(owner, method)
        mishap()
        return getattr(owner, method)(*arguments)

    setattr(owner, method, interrupted)


def schedule(parts, name):
    return parts.router.schedule([parse_request(request(name, id=f"req-{name}"))])[0]


def totals(families):
    return {
        (sample[0].removeprefix("shardsched_"), sample[1].get("result")): sample[2]
        for family in families
        for sample in family.samples
    }


def raise_unreachable():
    raise Unreachable("it is away")


def test_a_lost_race_is_a_second_attempt(parts):
    ledgers = type(parts.ledger)
    claim, rivals = ledgers.claim, [request("rival", vcpu=8, host="large")]

    def claim_after_a_rival(*arguments):
        if rivals:
            parts.client.adopt([rivals.pop()])
        return claim(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ledgers, "claim", claim_after_a_rival)
        assert hosts_of(schedule(parts, "x")) == ["small"]
    [account] = parts.router.why("x")
    assert (account.visits[0].attempts, account.choices[0].host, account.choices[0].passed) == (2, "small", 1)
    counted = totals(parts.workers._running["default"][0].metrics())
    assert counted["lost_races_total", None] == counted["attempts_total", "lost_race"] == 1
    assert counted["attempts_total", "placed"] == 1


def test_requests_taken_from_a_failed_worker_are_counted_and_logged_by_id(parts, caplog):
    before_next_call(parts.workers, "schedule", raise_unreachable)
    assert hosts_of(schedule(parts, "x"))
    assert parts.router.why("x")[0].visits[0].resends == 1
    assert totals(parts.router.metrics.collect())["resends_total", None] == 1
    assert ["req-x" in each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING] == [True]


def test_requests_are_reported_as_in_progress_or_waiting(parts):
    def load():
        counted = totals(parts.router.metrics.collect())
        return [counted.get((name, None)) for name in ("requests_in_hand", "requests_waiting", "calls_in_hand")]

    go_on = threading.Event()
    before_next_call(parts.workers, "schedule", lambda: go_on.wait(60))
    with ThreadPoolExecutor() as callers:
        for count, name in enumerate("xyz"):
            callers.submit(schedule, parts, name)
            wait_until(lambda: load() == [1, count, count + 1], "the load to show")  # noqa: B023
        go_on.set()
    assert load() == [0, 0, 0]


def test_history_is_written_after_a_database_outage_ends(parts, caplog):
    before_next_call(parts.ledger.history, "append", raise_unreachable)
    assert hosts_of(schedule(parts, "x"))
    assert len(wait_until(lambda: parts.ledger.history.why("x"), "the history to be written")) == 1
    assert "Cannot write the history" in caplog.text


def crash():
    raise RuntimeError("out of order")


def test_an_error_while_fencing_is_logged_and_frees_the_worker(parts, caplog):
    before_next_call(parts.workers, "schedule", raise_unreachable)
    before_next_call(parts.ledger.workers, "fence", crash)
    assert schedule(parts, "x").error is ErrorCode.INTERNAL_ERROR
    assert "RuntimeError: out of order" in caplog.text
    assert hosts_of(schedule(parts, "y"))


@pytest.mark.parametrize("method", ["append", "trim"])
def test_the_history_thread_survives_an_unexpected_error(parts, caplog, method):
    before_next_call(parts.ledger.history, method, crash)
    schedule(parts, "x")
    wait_until(lambda: "out of order" in caplog.text, "the error to be logged")
    schedule(parts, "y")
    wait_until(lambda: parts.ledger.history.why("y"), "the history to be written")


@pytest.mark.parametrize("healthy_workers", [0, 1])
def test_a_query_goes_to_another_worker_after_an_error(parts, monkeypatch, healthy_workers):
    list_workers, explain, asked = parts.workers.list_workers, parts.workers.explain, []

    def with_a_second_worker(shards):
        live = list_workers(["default"])
        return live._replace(workers=[*live.workers, live.workers[0]._replace(name="second")])

    def fail_at_first(worker, *arguments):
        asked.append(worker.name)
        if len(asked) <= 2 - healthy_workers:
            crash()
        return explain(list_workers([]).workers[0], *arguments)

    monkeypatch.setattr(parts.workers, "list_workers", with_a_second_worker)
    monkeypatch.setattr(parts.workers, "explain", fail_at_first)
    explanation = parts.router.explain(parse_request(request("x")))
    assert len(set(asked)) == len(asked) == 2
    assert getattr(explanation, "fits", False) == bool(healthy_workers)
