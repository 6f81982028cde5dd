"""One shard's waiting work, and its flights to workers.

Each worker has at most one call from this router. Whatever waits meanwhile goes together in the next.
A request that a worker keeps, to wait for a plugin, leaves the queue: a call of its own fetches the answer.
"""

import logging
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from shardsched.conf.settings import RouterSettings
from shardsched.db.services.worker_registrations import LiveWorker, WorkerRegistrations
from shardsched.model.batching import leading_batch
from shardsched.model.decision import Failed
from shardsched.model.errors import Abandoned, ErrorCode, Overloaded, SchedulerError, Unreachable
from shardsched.model.history import ids_of
from shardsched.model.quotas import binding
from shardsched.router.dispatch.shard_batch import ShardBatch
from shardsched.router.dispatch.worker_client import WorkerClient
from shardsched.router.dispatch.worker_registry import WorkerRegistry
from shardsched.rpc.protocol import BatchRequest, BatchResponse

LOG = logging.getLogger(__name__)

# Time for an answer that was committed just before the deadline to arrive.
_REPLY_SECONDS = 0.5
_RETRY_SECONDS = 0.05

# One of a parcel's requests, by its index there.
_Slot = tuple[ShardBatch, int]


class Load(NamedTuple):
    """Requests that wait, requests that are with workers, and the calls that brought them."""

    waiting: int
    in_hand: int
    calls: int


class ShardQueue:
    def __init__(
        self,
        shard: str,
        settings: Callable[[], RouterSettings],
        workers: WorkerClient,
        directory: WorkerRegistry,
        leases: WorkerRegistrations,
        spawn: Callable[..., object],
    ) -> None:
        self._shard, self._settings = shard, settings
        self._workers, self._directory, self._leases, self._spawn = workers, directory, leases, spawn
        self._lock = threading.Lock()
        self._waiting: deque[ShardBatch] = deque()
        self._busy: set[str] = set()
        self._last_used = ""
        self._calls = self._requests = 0
        self._fetching: set[ShardBatch] = set()

    def submit(self, parcel: ShardBatch) -> None:
        if parcel.later:
            self._fetching.add(parcel)
            self._spawn(self._fetch, parcel)
            return
        try:
            self._admit(len(parcel.requests))
        except Overloaded as error:
            parcel.failure = Failed.of(error, self._shard)
            parcel.done(parcel)
            return
        with self._lock:
            self._waiting.append(parcel)
        self.advance()

    def load(self) -> Load:
        with self._lock:
            waiting = sum(len(parcel.requests) for parcel in self._waiting)
            return Load(waiting, self._requests - waiting, self._calls)

    @contextmanager
    def admitted(self) -> Iterator[None]:
        """Count a call that does not go through the queue against the shard's bounds. Raises Overloaded."""
        self._admit(1)
        try:
            yield
        finally:
            with self._lock:
                self._calls, self._requests = self._calls - 1, self._requests - 1

    def advance(self) -> None:
        """Send what can be sent, and fail what never can."""
        if not self._waiting:
            return
        orphans: list[ShardBatch] = []
        if not self._directory.live(self._shard):
            with self._lock:
                orphans = list(self._waiting)
            self._directory.reread([self._shard])
        with self._lock:
            self._expire()
            live = self._directory.live(self._shard)
            # Only now, so that the cancellations are no older than the epochs that the work will be sent under.
            if cancelled := self._directory.cancelled:
                unwanted = [parcel for parcel in self._waiting if parcel.call in cancelled]
                self._fail(unwanted, Abandoned.code, str(Abandoned()))
            if not live and self._directory.is_sure:
                self._fail(orphans, ErrorCode.SHARD_UNAVAILABLE, f"the shard {self._shard} has no live worker")
            while self._waiting and (idle := [worker for worker in live if worker.name not in self._busy]):
                # The worker that was used last has the freshest table.
                worker = next((each for each in idle if each.name == self._last_used), None) or random.choice(idle)
                self._busy.add(worker.name)
                self._last_used = worker.name
                self._spawn(self._fly, worker, self._take_batch())

    def _admit(self, requests: int) -> None:
        settings = self._settings()
        most_calls, most_requests = settings.max_calls_per_shard, settings.max_requests_per_shard
        with self._lock:
            if self._calls >= most_calls or (self._calls and self._requests + requests > most_requests):
                raise Overloaded(
                    f"the shard {self._shard} has {self._calls} calls with {self._requests} requests in hand, "
                    f"and takes at most {most_calls} and {most_requests}; try again later"
                )
            self._calls, self._requests = self._calls + 1, self._requests + requests

    def _take_batch(self) -> list[ShardBatch]:
        room = leading_batch(request for parcel in self._waiting for request in parcel.requests)
        parcels = [self._waiting.popleft()]
        room -= len(parcels[0].requests)
        while self._waiting and (room := room - len(self._waiting[0].requests)) >= 0:
            parcels.append(self._waiting.popleft())
        return parcels

    def _fly(self, worker: LiveWorker, parcels: list[ShardBatch]) -> None:
        slots = [(parcel, index) for parcel in parcels for index in parcel.unanswered()]
        for parcel in parcels:
            parcel.worker, parcel.flights = worker.name, parcel.flights + 1
        self._ask(worker, parcels, slots, lambda: self._send(worker, parcels, slots))
        with self._lock:
            self._busy.remove(worker.name)
            for parcel in reversed(parcels):
                if parcel.failure or len(parcel.answers) + len(parcel.later) == len(parcel.requests):
                    self._finish(parcel)
                else:
                    self._waiting.appendleft(parcel)
        self.advance()

    def _send(self, worker: LiveWorker, parcels: list[ShardBatch], slots: Sequence[_Slot]) -> BatchResponse:
        settings, database_time = self._settings(), self._directory.database_time
        deadline = min(parcel.deadline for parcel in parcels)
        requests = tuple(parcel.requests[index] for parcel, index in slots)
        batch = BatchRequest(
            requests,
            worker.epoch,
            database_time(deadline),
            noted=settings.history_size > 0,
            quotas=binding(settings.quotas, requests),
            deadlines=tuple(database_time(parcel.deadline) for parcel, _ in slots) if parcels[1:] else (),
            may_wait=len(self._fetching) < settings.max_calls_per_shard,
        )
        return self._workers.schedule(worker, batch, max(0, deadline - time.monotonic()) + _REPLY_SECONDS)

    def _fetch(self, parcel: ShardBatch) -> None:
        kept, parcel.later = parcel.later, {}
        worker, receipts = kept[0][0], [receipt for _, receipt in kept.values()]
        seconds = max(0, parcel.deadline + _REPLY_SECONDS - time.monotonic())
        slots = [(parcel, index) for index in kept]
        self._ask(worker, [parcel], slots, lambda: self._workers.collect(worker, receipts, seconds))
        give_up_at = parcel.deadline + (_REPLY_SECONDS if parcel.later else 0)
        if len(parcel.answers) < len(kept) and time.monotonic() >= give_up_at:
            message = f"the plugins of the shard {self._shard} did not finish within {self._settings().timeout:g} s"
            message = self._too_late(parcel) if parcel.timed_out else message
            parcel.later, parcel.failure = {}, Failed(ErrorCode.DEADLINE_EXCEEDED, message, self._shard)
        self._fetching.remove(parcel)
        parcel.done(parcel)

    def _ask(
        self, worker: LiveWorker, parcels: list[ShardBatch], slots: Sequence[_Slot], call: Callable[[], BatchResponse]
    ) -> None:
        """Note what the worker says of each slot. Whatever it neither answers nor keeps, it can no longer claim."""
        try:
            answers = call()
            notes = answers.notes or [b""] * len(slots)
            for (parcel, index), answer, note in zip(slots, answers.decisions, notes, strict=True):
                if answer is not None:
                    parcel.answers[index], parcel.notes[index] = answer, (worker.name, parcel.flights - 1, note)
            for position, receipt in answers.later.items():
                parcel, index = slots[position]
                parcel.later[index], parcel.notes[index] = (worker, receipt), (worker.name, parcel.flights - 1, b"")
            if sum(answer is None for answer in answers.decisions) == len(answers.later):
                return
        except Unreachable as error:
            LOG.warning("Recalling requests %s from %s of shard %s: %s", _ids(slots), worker.name, self._shard, error)
            self._directory.suspect(worker)
            for parcel in parcels:
                parcel.timed_out, parcel.last_trouble = True, str(error)
        except Exception as error:
            LOG.exception("The worker %s of shard %s failed on requests %s", worker.name, self._shard, _ids(slots))
            for parcel in parcels:
                message = f"a worker of the shard {self._shard} failed: {error}".splitlines()[0]
                parcel.failure = Failed(ErrorCode.INTERNAL_ERROR, message, self._shard)
        self._fence(worker, parcels)

    def _fence(self, worker: LiveWorker, parcels: list[ShardBatch]) -> None:
        """Make sure that the worker cannot still claim what it was sent, before anyone else is asked."""
        while time.monotonic() < max(parcel.deadline for parcel in parcels) + _REPLY_SECONDS * 2:
            time.sleep(_RETRY_SECONDS)
            try:
                self._leases.revoke(worker)
                break
            except SchedulerError as error:
                for parcel in parcels:
                    parcel.last_trouble = str(error)
                time.sleep(_RETRY_SECONDS * 4)
        self._directory.reread()

    def _expire(self) -> None:
        now = time.monotonic()
        for parcel in [parcel for parcel in self._waiting if parcel.deadline <= now]:
            self._fail([parcel], ErrorCode.DEADLINE_EXCEEDED, self._too_late(parcel))

    def _too_late(self, parcel: ShardBatch) -> str:
        cause = parcel.last_trouble or self._directory.trouble
        message = f"the shard {self._shard} did not decide it within {self._settings().timeout:g} s"
        return f"{message}: {cause}" if cause else message

    def _fail(self, parcels: list[ShardBatch], code: ErrorCode, message: str) -> None:
        for parcel in parcels:
            if parcel in self._waiting:
                self._waiting.remove(parcel)
                parcel.failure = Failed(code, message, self._shard)
                self._finish(parcel)

    def _finish(self, parcel: ShardBatch) -> None:
        self._calls, self._requests = self._calls - 1, self._requests - len(parcel.requests)
        parcel.done(parcel)


def _ids(slots: Sequence[_Slot]) -> str:
    return ids_of(parcel.requests[index] for parcel, index in slots)
