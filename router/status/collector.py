"""Gathering what the listener shows. Whatever fails to answer costs only its own part."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, Protocol, TypeVar

from shardsched.conf.settings import Settings
from shardsched.db.ledger import Ledger
from shardsched.db.services.worker_registrations import LiveWorker
from shardsched.model.errors import SchedulerError
from shardsched.model.history import Account
from shardsched.router.status.background_calls import BackgroundCalls, awaited
from shardsched.router.status.warnings import Survey
from shardsched.rpc.protocol import MetricFamily

T = TypeVar("T")

# A scrape waits for the ledger and then for the workers, within Prometheus's default timeout of 10 s.
_LEDGER_SECONDS = 5.0
_ANSWER_SECONDS = 2.0
_FRESH_SECONDS = 0.5
_REFUSALS_SHOWN = 12


class Broker(Protocol):
    """Both methods raise a SchedulerError when they get no answer."""

    def metrics(self, worker: LiveWorker, timeout: float) -> list[MetricFamily]: ...

    def probe(self) -> None: ...


class Health(NamedTuple):
    """What is wrong with each part, or None."""

    database: str | None
    broker: str | None
    router: str | None

    @property
    def troubles(self) -> list[str]:
        return [trouble for trouble in self if trouble]


class StatusCollector:
    def __init__(self, ledger: Ledger, broker: Broker, settings: Callable[[], Settings]) -> None:
        self.settings = settings
        self.is_serving = False
        self._ledger, self._broker = ledger, broker
        self._inquiries = BackgroundCalls(_FRESH_SECONDS)

    def health(self) -> Health:
        deadline = time.monotonic() + _ANSWER_SECONDS
        database, broker = (
            self._inquiries.ask("clock", self._ledger.now),
            self._inquiries.ask("broker", self._broker.probe),
        )
        return Health(
            _trouble(database, "the database", deadline),
            _trouble(broker, "the broker", deadline),
            None if self.is_serving else "the router is starting or stopping, and takes no calls",
        )

    def survey(self) -> Survey | None:
        return self._read("survey", lambda: Survey.of(self._ledger, self.settings()))

    def refusals(self) -> list[Account] | None:
        return self._read("refusals", lambda: self._ledger.history.refusals(_REFUSALS_SHOWN))

    def worker_metrics(self) -> dict[LiveWorker, list[MetricFamily] | None]:
        """None for a worker that has a lease but did not answer."""
        roster = self._read("roster", self._ledger.leases.roster)
        deadline = time.monotonic() + _ANSWER_SECONDS
        asked = {
            worker: self._inquiries.ask(worker[:2], functools.partial(self._broker.metrics, worker, _ANSWER_SECONDS))
            for worker in (roster.workers if roster else ())
        }
        return {worker: _or_none(answer, deadline) for worker, answer in asked.items()}

    def _read(self, key: str, read: Callable[[], T]) -> T | None:
        return _or_none(self._inquiries.ask(key, read), time.monotonic() + _LEDGER_SECONDS)


def _or_none(answer: Future[T], deadline: float) -> T | None:
    try:
        return awaited(answer, "it", deadline)
    except SchedulerError:
        return None


def _trouble(answer: Future[T], who: str, deadline: float) -> str | None:
    try:
        awaited(answer, who, deadline)
    except SchedulerError as error:
        # The error's own text may name a database user, and the listener has no authentication.
        return f"{who} does not answer" if error.code == "unreachable" else f"{who} fails; see the router's log"
    return None
