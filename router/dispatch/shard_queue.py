"""Queues one shard's batches, sends them to its workers, and fails over when a worker does not reply.

A batch is one caller's requests for this shard. While the workers are busy, batches wait, and are then sent together.
If a worker defers a request to wait for a slow plugin, the request leaves this queue, and a separate call collects its
decision.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, TypeVar

from shardsched.concurrency.retry import Backoff, retry
from shardsched.conf.settings import RouterSettings
from shardsched.db.services.worker_registrations import LiveWorker
from shardsched.model.decision import Failed
from shardsched.model.errors import Abandoned, ErrorCode, Overloaded, SchedulerError, Unreachable
from shardsched.model.quotas import applicable_quotas
from shardsched.model.reports.history import ids_of
from shardsched.model.requests.batching import count_that_fits_one_batch
from shardsched.router.dispatch.shard_batch import DeferredJob, ShardBatch
from shardsched.router.dispatch.worker_chooser import WorkerChooser
from shardsched.router.dispatch.worker_registry import WorkerRegistry
from shardsched.rpc.protocol import BatchRequest, BatchResponse

LOG = logging.getLogger(__name__)

T = TypeVar("T")

# How long to wait for a reply after the deadline, in case a decision was committed just before the deadline.
_REPLY_GRACE_SECONDS = 0.5
# Without this pause, the router would resend an undecided batch in a tight loop.
_RESEND_PAUSE_SECONDS = 0.05
_FENCE_RETRY_SECONDS = 0.25
_QUERY_RETRY_SECONDS = 0.4

_Slot = tuple[ShardBatch, int]  # Locates a request by its batch and its index in that batch.


class InProgressCounts(NamedTuple):
    """How much work a router has in progress for one shard."""

    waiting: int  # Requests that are queued in the router.
    in_flight: int  # Requests that have been sent to a worker.
    calls: int  # Open calls from clients.


class ShardQueue:
    def __init__(
        self, shard: str, settings: Callable[[], RouterSettings], registry: WorkerRegistry, executor: Executor
    ) -> None:
        self._shard, self._settings, self._executor = shard, settings, executor
        self._worker_client, self._registry = registry.client, registry
        self._lock = threading.Lock()
        self._waiting: deque[ShardBatch] = deque()
        self._collecting: set[ShardBatch] = set()  # The batches whose deferred decisions are being collected.
        self._chooser = WorkerChooser()
        self._call_count = self._request_count = 0

    def submit(self, batch: ShardBatch) -> None:
        if batch.deferred_jobs:
            self._collecting.add(batch)
            self._spawn(partial(self._collect, batch))
            return
        try:
            self._admit(len(batch.requests))
        except Overloaded as error:
            batch.failure = Failed.of(error, self._shard)
            batch.on_done(batch)
            return
        with self._lock:
            self._waiting.append(batch)
        self.dispatch()

    def query(self, call: Callable[[LiveWorker, float], T], deadline: float) -> T | Failed:
        """Run `call(worker, timeout)` on a live worker, failing over until the deadline.

        The call must not claim resources, because this method does not fence a worker (block its later claims) that
        fails to reply. If the call did claim resources, that worker could still make its claim after the failover.
        """
        backoff = Backoff(_QUERY_RETRY_SECONDS)
        failed_workers: set[str] = set()
        while (timeout := deadline - time.monotonic()) > 0:
            if not self._registry.live_workers(self._shard):
                self._registry.refresh([self._shard])
            with self._lock:
                if not (workers := self._registry.live_workers(self._shard)):
                    return self._no_live_worker()
                untried = [worker for worker in workers if worker.name not in failed_workers]
                worker = self._chooser.start_query(untried or workers)
            try:
                return call(worker, timeout)
            except Unreachable as error:
                LOG.warning("The worker %s of shard %s did not reply: %s", worker.name, self._shard, error)
                self._registry.mark_suspect(worker)
            except Exception as error:
                LOG.exception("The worker %s of shard %s failed", worker.name, self._shard)
                if len(untried) <= 1:
                    return self._internal_error(error)
                failed_workers.add(worker.name)
                continue
            finally:
                with self._lock:
                    self._chooser.end_query(worker)
            backoff.pause()
        message = f"no worker of the shard {self._shard} answered in time"
        return Failed(ErrorCode.DEADLINE_EXCEEDED, message, self._shard)

    def in_progress(self) -> InProgressCounts:
        with self._lock:
            waiting = sum(len(batch.requests) for batch in self._waiting)
            return InProgressCounts(waiting, self._request_count - waiting, self._call_count)

    @contextmanager
    def admit_one(self) -> Iterator[None]:
        """Count a call that bypasses the queue against the shard's limits. Raises Overloaded."""
        self._admit(1)
        try:
            yield
        finally:
            with self._lock:
                self._call_count, self._request_count = self._call_count - 1, self._request_count - 1

    def dispatch(self) -> None:
        """Send waiting batches to idle workers, and fail the batches that are expired, cancelled or have no worker."""
        if not self._waiting:
            return
        batches_without_worker: list[ShardBatch] = []
        if not self._registry.live_workers(self._shard):
            with self._lock:
                batches_without_worker = list(self._waiting)
            self._registry.refresh([self._shard])
        with self._lock:
            now = time.monotonic()
            for batch in [batch for batch in self._waiting if batch.deadline <= now]:
                self._fail([batch], self._deadline_exceeded(batch))
            workers = self._registry.live_workers(self._shard)
            # Cancelling a client's call increments the workers' epochs (fencing tokens), so that its batches can no
            # longer claim. A cancelled batch must therefore never be sent with a new epoch. The registry updates
            # `cancelled_calls` before `live_workers`, so reading them in the opposite order misses no cancellation.
            if cancelled_calls := self._registry.cancelled_calls:
                cancelled = [batch for batch in self._waiting if batch.call_token in cancelled_calls]
                self._fail(cancelled, Failed.of(Abandoned(), self._shard))
            if not workers and self._registry.is_reliable:
                self._fail(batches_without_worker, self._no_live_worker())
            while self._waiting and (worker := self._chooser.start_batch(workers, len(self._waiting[0].requests), now)):
                self._spawn(partial(self._send, worker, self._take_batches(), now))

    def _spawn(self, task: Callable[[], None]) -> None:
        def run() -> None:
            try:
                task()
            except Exception:
                # Nothing reads the executor's future, so the error would otherwise be lost.
                LOG.exception("A dispatch thread failed")

        self._executor.submit(run)

    def _admit(self, request_count: int) -> None:
        settings = self._settings()
        max_calls, max_requests = settings.max_calls_per_shard, settings.max_requests_per_shard
        with self._lock:
            calls, requests = self._call_count, self._request_count
            if calls >= max_calls or (calls and requests + request_count > max_requests):
                raise Overloaded(
                    f"the shard {self._shard} has {calls} calls with {requests} requests in progress, "
                    f"and its limits are {max_calls} calls and {max_requests} requests; try again later"
                )
            self._call_count, self._request_count = calls + 1, requests + request_count

    def _take_batches(self) -> list[ShardBatch]:
        """Remove and return as many of the first batches as fit in one call to a worker, and at least one batch."""
        # In the name of this helper, "batch" means one message to a worker (a BatchRequest), not a ShardBatch.
        remaining = count_that_fits_one_batch(request for batch in self._waiting for request in batch.requests)
        batches = [self._waiting.popleft()]
        remaining -= len(batches[0].requests)
        while self._waiting and (remaining := remaining - len(self._waiting[0].requests)) >= 0:
            batches.append(self._waiting.popleft())
        return batches

    def _send(self, worker: LiveWorker, batches: list[ShardBatch], started: float) -> None:
        slots = [(batch, index) for batch in batches for index in batch.unanswered_indexes()]
        for batch in batches:
            batch.last_worker, batch.send_count = worker.name, batch.send_count + 1
        self._call_worker(worker, batches, slots, lambda: self._schedule(worker, batches, slots))
        with self._lock:
            self._chooser.end_batch(worker, started)
            for batch in reversed(batches):
                if batch.failure or len(batch.decisions) + len(batch.deferred_jobs) == len(batch.requests):
                    self._finish(batch)
                else:
                    self._waiting.appendleft(batch)
        self.dispatch()

    def _schedule(self, worker: LiveWorker, batches: list[ShardBatch], slots: Sequence[_Slot]) -> BatchResponse:
        settings, to_database_time = self._settings(), self._registry.to_database_time
        deadline = min(batch.deadline for batch in batches)
        requests = tuple(batch.requests[index] for batch, index in slots)
        seconds_left = max(0, deadline - time.monotonic())
        message = BatchRequest(
            requests,
            worker.epoch,
            to_database_time(deadline),
            with_details=settings.history_size > 0,
            quotas=applicable_quotas(settings.quotas, requests),
            deadlines=tuple(to_database_time(batch.deadline) for batch, _ in slots) if len(batches) > 1 else (),
            may_wait=len(self._collecting) < settings.max_calls_per_shard,
            seconds_left=seconds_left,
        )
        response = self._worker_client.schedule(worker, message, seconds_left + _REPLY_GRACE_SECONDS)
        with self._lock:
            self._chooser.race_budget.record(len(requests), response.lost_races)
        return response

    def _collect(self, batch: ShardBatch) -> None:
        deferred, batch.deferred_jobs = batch.deferred_jobs, {}
        worker, job_ids = next(iter(deferred.values())).worker, [job.id for job in deferred.values()]
        batch.last_worker, batch.send_count = worker.name, 1
        timeout = max(0, batch.deadline + _REPLY_GRACE_SECONDS - time.monotonic())
        slots = [(batch, index) for index in deferred]
        self._call_worker(worker, [batch], slots, lambda: self._worker_client.collect(worker, job_ids, timeout))
        give_up_at = batch.deadline + (_REPLY_GRACE_SECONDS if batch.deferred_jobs else 0)
        if len(batch.decisions) < len(deferred) and time.monotonic() >= give_up_at:
            message = f"the plugins of the shard {self._shard} did not finish within {self._settings().timeout:g} s"
            too_slow = Failed(ErrorCode.DEADLINE_EXCEEDED, message, self._shard)
            batch.deferred_jobs = {}
            batch.failure = self._deadline_exceeded(batch) if batch.timed_out else too_slow
        self._collecting.remove(batch)
        batch.on_done(batch)

    def _call_worker(
        self, worker: LiveWorker, batches: list[ShardBatch], slots: Sequence[_Slot], call: Callable[[], BatchResponse]
    ) -> None:
        """Record the worker's reply in the batches, and fence the worker if it left a request unanswered.

        This never raises, so that the caller always frees the worker and finishes the batches.
        """
        try:
            if _record_response(worker, slots, call()):
                return
        except Unreachable as error:
            LOG.warning("Taking requests %s back from %s of shard %s: %s", _ids(slots), worker.name, self._shard, error)
            self._registry.mark_suspect(worker)
            for batch in batches:
                batch.timed_out, batch.last_error = True, str(error)
        except Exception as error:
            LOG.exception("The worker %s of shard %s failed on requests %s", worker.name, self._shard, _ids(slots))
            for batch in batches:
                batch.failure = self._internal_error(error)
        try:
            self._fence(worker, batches)
        except Exception as error:
            LOG.exception("Cannot fence the worker %s of shard %s", worker.name, self._shard)
            for batch in batches:
                batch.failure = self._internal_error(error)

    def _fence(self, worker: LiveWorker, batches: list[ShardBatch]) -> None:
        """Increment the worker's epoch (its fencing token), so that it cannot claim these requests after a failover."""
        give_up_at = max(batch.deadline for batch in batches) + 2 * _REPLY_GRACE_SECONDS
        if time.monotonic() < give_up_at:
            time.sleep(_RESEND_PAUSE_SECONDS)
            try:
                backoff = Backoff(_FENCE_RETRY_SECONDS, deadline=give_up_at)
                retry(lambda: self._registry.fence(worker), SchedulerError, backoff)
            except SchedulerError as error:
                # The batches have expired by now, so they are not sent again.
                for batch in batches:
                    batch.last_error = str(error)
        self._registry.refresh()

    def _fail(self, batches: list[ShardBatch], failure: Failed) -> None:
        for batch in batches:
            if batch in self._waiting:
                self._waiting.remove(batch)
                batch.failure = failure
                self._finish(batch)

    def _finish(self, batch: ShardBatch) -> None:
        self._call_count, self._request_count = self._call_count - 1, self._request_count - len(batch.requests)
        batch.on_done(batch)

    def _no_live_worker(self) -> Failed:
        message = self._registry.last_error or f"the shard {self._shard} has no live worker"
        return Failed(ErrorCode.SHARD_UNAVAILABLE, message, self._shard)

    def _deadline_exceeded(self, batch: ShardBatch) -> Failed:
        cause = batch.last_error or self._registry.last_error
        message = f"the shard {self._shard} did not decide the request within {self._settings().timeout:g} s"
        return Failed(ErrorCode.DEADLINE_EXCEEDED, f"{message}: {cause}" if cause else message, self._shard)

    def _internal_error(self, error: Exception) -> Failed:
        message = f"a worker of the shard {self._shard} failed: {error}".splitlines()[0]
        return Failed(ErrorCode.INTERNAL_ERROR, message, self._shard)


def _record_response(worker: LiveWorker, slots: Sequence[_Slot], response: BatchResponse) -> bool:
    """Copy the response into the batches. Return whether every request was decided or deferred."""
    scores = response.details or [b""] * len(slots)
    for (batch, index), decision, encoded_scores in zip(slots, response.decisions, scores, strict=True):
        if decision is not None:
            batch.decisions[index] = decision
            batch.traces[index] = worker.name, batch.send_count - 1, encoded_scores
    for position, job_id in response.job_ids.items():
        batch, index = slots[position]
        batch.deferred_jobs[index] = DeferredJob(worker, job_id)
        batch.traces[index] = worker.name, batch.send_count - 1, b""
    return sum(decision is None for decision in response.decisions) == len(response.job_ids)


def _ids(slots: Sequence[_Slot]) -> str:
    return ids_of(batch.requests[index] for batch, index in slots)
