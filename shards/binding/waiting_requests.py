"""Where a worker's slow requests wait, each on a thread of its own, while its batches go by.

The router is given a receipt for each, and comes back for the answer. What the threads need of the ledger or of the
deciding thread they ask for together, so that a thousand of them cost about what one batch does.
"""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from shardsched.concurrency.coalescer import Coalescer
from shardsched.db.ledger import Ledger
from shardsched.engine.framework.advisors import AdviceRequest
from shardsched.model.decision import Failed, InProgress, Placed
from shardsched.model.errors import ErrorCode, PluginFailed, SchedulerError, Unreachable
from shardsched.model.fleet import ProvisionalToken
from shardsched.rpc.protocol import BatchResponse
from shardsched.shards.binding.binding_cycle import BindingCycle, Interrupted
from shardsched.shards.job import Job, answers_of

LOG = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_WAITING = 3000
_PAUSE_SECONDS = 0.1
# An answer that no router has come for is forgotten this long after its deadline.
_KEPT_SECONDS = 10.0


class Desk(Protocol):
    """The worker. Each method but `ended` waits for its turn."""

    shard: str

    def resume(self, jobs: Sequence[Job]) -> None: ...

    def unreserve(self, jobs: Sequence[Job]) -> None: ...

    def ended(self, jobs: Sequence[Job]) -> None: ...


class WaitingRequests:
    def __init__(self, desk: Desk, ledger: Ledger) -> None:
        self._desk, self._ledger = desk, ledger
        self._lock = threading.Lock()
        # From the monotonic clock to the database's. It only says when to stop waiting: the ledger minds the deadline.
        self._clock_offset = time.time() - time.monotonic()
        # By receipt: the jobs that are running, with who waits for each, and those that have ended, with until when.
        self._running: dict[str, tuple[Job, list[threading.Event]]] = {}
        self._ended: dict[str, tuple[Job, float]] = {}
        self._holding: dict[ProvisionalToken, BindingCycle] = {}
        self._resume, self._unreserve = _for_all(desk.resume), _for_all(desk.unreserve)
        self._recall = Coalescer(ledger.find_previous_results)
        self._confirm, self._drop = Coalescer(ledger.provisional.confirm), _for_all(ledger.provisional.drop)

    def __len__(self) -> int:
        return len(self._running)

    @property
    def has_room(self) -> bool:
        return len(self._running) < _MOST_WAITING

    def take(self, jobs: Sequence[Job]) -> dict[int, str]:
        """Take over the jobs that have a detour, and give their receipts."""
        if not (receipts := {index: secrets.token_hex(8) for index, job in enumerate(jobs) if job.detour}):
            return {}
        with self._lock:
            self._running |= {receipt: (jobs[index], []) for index, receipt in receipts.items()}

        def start_all() -> None:
            with contextlib.suppress(SchedulerError):
                self._clock_offset = self._ledger.now() - time.monotonic()
            clock_offset = self._clock_offset
            for index, receipt in receipts.items():
                job = jobs[index]
                try:
                    _start(self._see_through, receipt, job, job.deadline - clock_offset)
                except RuntimeError as error:
                    # Nothing renews its hold, which therefore lapses.
                    job.answer = Failed(ErrorCode.OVERLOADED, f"the worker {error}", self._desk.shard)
                    self._end(receipt, job, job.deadline - clock_offset)

        # Starting many threads takes a while, and the rest of the batch has its answers now.
        _start(start_all)
        return receipts

    def collect(self, receipts: Sequence[str], timeout: float) -> BatchResponse:
        """Waits until one of the jobs has ended. One that is not known here is handed back."""
        news = threading.Event()
        with self._lock:
            watched = [self._running[receipt][1] for receipt in receipts if receipt in self._running]
            for watchers in watched:
                watchers.append(news)
        if len(watched) == len(receipts):
            news.wait(timeout)
        with self._lock:
            for watchers in watched:
                watchers.remove(news)
            later = {index: receipt for index, receipt in enumerate(receipts) if receipt in self._running}
            return answers_of([self._ended.pop(receipt, (None, 0.0))[0] for receipt in receipts], later)

    def renew(self) -> None:
        """Call it several times in `HOLD_SECONDS`."""
        now = time.monotonic()
        with self._lock:
            self._ended = {receipt: kept for receipt, kept in self._ended.items() if kept[1] > now}
            holding = dict(self._holding)
        if holding:
            for reservation, is_held in zip(
                holding.values(), self._ledger.provisional.renew(list(holding)), strict=True
            ):
                if not is_held:
                    reservation.lost.set()

    def _see_through(self, receipt: str, job: Job, deadline: float) -> None:
        try:
            while detour := job.detour:
                job.detour = None
                if isinstance(detour, AdviceRequest):
                    job.counsel = detour.ask(job.counsel)
                elif isinstance(detour, InProgress):
                    self._await_other_copy(job, deadline)
                else:
                    self._bind(job, detour, deadline)
                if job.answer is None and time.monotonic() < deadline:
                    self._resume(job)
        except Unreachable as error:
            LOG.warning("Handing back request %r: %s", job.request.id, error)
        except Exception as error:
            LOG.exception("Request %r: %s", job.request.id, error)
            failure = error if isinstance(error, SchedulerError) else SchedulerError("a worker failed; see its log")
            job.answer = job.answer or Failed.of(failure, self._desk.shard)
        finally:
            self._end(receipt, job, deadline)

    def _await_other_copy(self, job: Job, deadline: float) -> None:
        while time.monotonic() < deadline:
            time.sleep(_PAUSE_SECONDS)
            if not isinstance(earlier := self._recall(job.request), InProgress):
                job.answer = earlier
                return

    def _bind(self, job: Job, reservation: BindingCycle, deadline: float) -> None:
        """It leaves the job with no answer if the room was lost on the way."""
        plan = reservation.plan
        assert plan.holder
        with self._lock:
            self._holding[plan.holder] = reservation
        try:
            job.answer = reservation.permit_and_bind(deadline)
            if job.answer is None and _persist(self._confirm, plan.holder, deadline):
                job.answer, job.reservation = Placed(self._desk.shard, plan.placements), None
                return
        except Interrupted:
            pass
        except PluginFailed as error:
            LOG.exception("Request %r: %s", job.request.id, error)
            job.answer = Failed.of(error, self._desk.shard)
        finally:
            with self._lock:
                del self._holding[plan.holder]
        # Plugins first, so that none hears of the next try, on any worker, before it has heard the end of this one.
        self._unreserve(job)
        _persist(self._drop, plan.holder, deadline)

    def _end(self, receipt: str, job: Job, deadline: float) -> None:
        try:
            if job.reservation:
                self._unreserve(job)
            self._desk.ended([job])
        finally:
            with self._lock:
                self._ended[receipt] = job, deadline + _KEPT_SECONDS
                for watcher in self._running.pop(receipt)[1]:
                    watcher.set()


def _start(work: Callable[..., None], *arguments: object) -> None:
    # A plugin that never returns must not keep the process from ending.
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _for_all(work: Callable[[Sequence[T]], None]) -> Coalescer[T, None]:
    def with_results(items: Sequence[T]) -> list[None]:
        work(items)
        return [None] * len(items)

    return Coalescer(with_results)


def _persist(write: Callable[[ProvisionalToken], T], holder: ProvisionalToken, deadline: float) -> T:
    """A bind may have changed the world, so a short outage of the database does not undo it."""
    while True:
        try:
            return write(holder)
        except Unreachable:
            if time.monotonic() >= deadline:
                raise
            time.sleep(_PAUSE_SECONDS)
