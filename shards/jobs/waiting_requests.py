"""Gives a request its own thread while it waits for a slow plugin, so that other batches can continue.

A `Job` is the worker's state for one request. The router gets a job id for each waiting request, and collects the
decision later. The threads' concurrent calls to the database and to the worker are merged into batches (coalesced), so
that a thousand waiting requests cost about as much as one batch.
"""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from shardsched.concurrency.coalescer import Coalescer
from shardsched.concurrency.retry import Backoff, retry
from shardsched.concurrency.threads import start_daemon_thread
from shardsched.db.ledger import Ledger
from shardsched.engine.framework.advice_results import AdviceRequest
from shardsched.model.decision import Failed, InProgress, Placed
from shardsched.model.errors import ErrorCode, SchedulerError, Unreachable
from shardsched.rpc.protocol import BatchResponse
from shardsched.shards.binding.binding_cycle import BindingCycle, BindingInterrupted
from shardsched.shards.binding.claim_renewer import ClaimRenewer
from shardsched.shards.jobs.job import Job, build_response

LOG = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_WAITING = 3000
_PAUSE_SECONDS = 0.1
_UNCOLLECTED_SECONDS = 10.0  # A decision that no router collects is discarded this long after its deadline.


class JobWorker(Protocol):
    """What this module needs from the worker. `resume` and `unreserve` take the worker's lock."""

    shard: str

    def resume(self, jobs: Sequence[Job]) -> None: ...

    def unreserve(self, jobs: Sequence[Job]) -> None: ...

    def report_finished(self, jobs: Sequence[Job]) -> None: ...


class _FinishedJob(NamedTuple):
    job: Job
    discard_at: float  # On the monotonic clock.


class WaitingRequests:
    def __init__(self, worker: JobWorker, ledger: Ledger, renewer: ClaimRenewer) -> None:
        self._worker, self._ledger, self._renewer = worker, ledger, renewer
        self._lock = threading.Lock()
        # The offset from the monotonic clock to the database's clock. Until `take_over` reads that clock, the local
        # clock stands in. The offset only decides when a thread stops waiting, and the database enforces the deadline.
        self._clock_offset = time.time() - time.monotonic()
        # Both maps are keyed by job id. A running job has an event for each `collect` call that waits for it.
        self._running: dict[str, list[threading.Event]] = {}
        self._finished: dict[str, _FinishedJob] = {}
        self._resume, self._unreserve = _coalesce(worker.resume), _coalesce(worker.unreserve)
        self._find_previous_result = Coalescer(ledger.find_previous_results)
        # A provisional claim is confirmed if the permit and bind plugins accept it, and is dropped otherwise.
        self._confirm, self._drop = Coalescer(ledger.provisional.confirm), _coalesce(ledger.provisional.drop)

    def __len__(self) -> int:
        return len(self._running)

    @property
    def has_capacity(self) -> bool:
        return len(self._running) < _MAX_WAITING

    def take_over(self, jobs: Sequence[Job]) -> dict[int, str]:
        """Start a thread for each job that has to wait. Return the ids of those jobs, by their index in `jobs`."""
        if not (job_ids := {index: secrets.token_hex(8) for index, job in enumerate(jobs) if job.waiting_for}):
            return {}
        with self._lock:
            self._running |= {job_id: [] for job_id in job_ids.values()}

        def start_all() -> None:
            with contextlib.suppress(SchedulerError):
                self._clock_offset = self._ledger.now() - time.monotonic()
            clock_offset = self._clock_offset
            for index, job_id in job_ids.items():
                job = jobs[index]
                try:
                    start_daemon_thread(self._run_job, job_id, job, job.deadline - clock_offset)
                except RuntimeError:
                    # If the job has claims, they need no clean-up, because they expire when nothing renews them.
                    job.decision = Failed(ErrorCode.OVERLOADED, "the worker is out of threads", self._worker.shard)
                    self._finish(job_id, job, job.deadline - clock_offset)

        # Start the threads in the background, because that takes time and the rest of the batch can be answered now.
        try:
            start_daemon_thread(start_all)
        except RuntimeError:
            start_all()
        return job_ids

    def collect(self, job_ids: Sequence[str], timeout: float) -> BatchResponse:
        """Wait until one job finishes. An unknown job id gets no decision, so the router resends its request."""
        any_finished = threading.Event()
        with self._lock:
            event_lists = [self._running[job_id] for job_id in job_ids if job_id in self._running]
            for events in event_lists:
                events.append(any_finished)
        if len(event_lists) == len(job_ids):  # All the jobs are still running.
            any_finished.wait(timeout)
        with self._lock:
            for events in event_lists:
                events.remove(any_finished)
            unfinished = {index: job_id for index, job_id in enumerate(job_ids) if job_id in self._running}
            finished = [self._finished.pop(job_id, None) for job_id in job_ids]
            return build_response([entry.job if entry else None for entry in finished], unfinished)

    def discard_uncollected(self) -> None:
        now = time.monotonic()
        with self._lock:
            self._finished = {job_id: entry for job_id, entry in self._finished.items() if entry.discard_at > now}

    def _run_job(self, job_id: str, job: Job, deadline: float) -> None:
        try:
            while waiting_for := job.waiting_for:
                job.waiting_for = None
                if isinstance(waiting_for, AdviceRequest):
                    job.advice = waiting_for.ask()
                elif isinstance(waiting_for, InProgress):
                    self._await_duplicate(job, deadline)
                else:
                    self._bind(job, waiting_for, deadline)
                if job.decision is None and time.monotonic() < deadline:
                    self._resume(job)
        except Unreachable as error:
            LOG.warning("Returning request %r to the router: %s", job.request.id, error)
        except Exception as error:
            LOG.exception("Request %r: %s", job.request.id, error)
            failure = error if isinstance(error, SchedulerError) else SchedulerError("a worker failed; see its log")
            job.decision = job.decision or Failed.of(failure, self._worker.shard)
        finally:
            self._finish(job_id, job, deadline)

    def _await_duplicate(self, job: Job, deadline: float) -> None:
        """Wait while plugins are running for an earlier copy of this request. If that copy has a result, use it."""
        while time.monotonic() < deadline:
            time.sleep(_PAUSE_SECONDS)
            if not isinstance(previous := self._find_previous_result(job.request), InProgress):
                job.decision = previous
                return

    def _bind(self, job: Job, cycle: BindingCycle, deadline: float) -> None:
        """Run the permit and bind plugins. If the plan's claims expire or are released, the job stays undecided."""
        plan, token = cycle.plan, cycle.plan.provisional_token
        assert token
        with self._renewer.keep_renewed({token: cycle}), contextlib.suppress(BindingInterrupted):
            job.decision = cycle.permit_and_bind(deadline)
            if job.decision is None and _retry_until(deadline, lambda: self._confirm(token)):
                job.decision, job.binding_cycle = Placed(self._worker.shard, plan.placements), None
                return
        # Unreserve first. Once the claims are dropped, any worker can start another attempt, and the plugins must
        # already know that this attempt has ended.
        self._unreserve(job)
        _retry_until(deadline, lambda: self._drop(token))

    def _finish(self, job_id: str, job: Job, deadline: float) -> None:
        try:
            if job.binding_cycle:
                self._unreserve(job)
            self._worker.report_finished([job])
        finally:
            with self._lock:
                self._finished[job_id] = _FinishedJob(job, deadline + _UNCOLLECTED_SECONDS)
                for event in self._running.pop(job_id):
                    event.set()


def _coalesce(work: Callable[[Sequence[T]], None]) -> Coalescer[T, None]:
    """Wrap `work`, which returns no results, in a Coalescer. Concurrent calls then merge into one call of `work`."""

    def with_results(items: Sequence[T]) -> list[None]:
        work(items)
        return [None] * len(items)

    return Coalescer(with_results)


def _retry_until(deadline: float, write: Callable[[], T]) -> T:
    """Retry a write during a short database outage.

    Otherwise the claims would expire unconfirmed, although a bind plugin may already have changed another system.
    """
    return retry(write, Unreachable, Backoff(_PAUSE_SECONDS, deadline=deadline))
