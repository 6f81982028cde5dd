"""A batch of requests that a caller's thread hands to the dispatcher, to be sent to one of a shard's workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardsched.db.services.worker_registrations import LiveWorker
from shardsched.model.decision import Decision, Failed
from shardsched.model.requests.request import Request


class DeferredJob(NamedTuple):
    """Identifies a request that waits on a worker for a slow plugin, so that its decision can be collected later."""

    worker: LiveWorker
    id: str


@dataclass(eq=False)
class ShardBatch:
    """One call's requests for one shard, to be decided in order. The dicts are keyed by index in `requests`.

    When `on_done` is called, each request is in `decisions` or in `deferred_jobs`, or else `failure` says why not.

    If `deferred_jobs` is already filled at submission, the batch schedules nothing. It collects the decisions of those
    jobs, which are all on one worker, and is done as soon as one job ends. If a job ends without a decision, its
    request is in neither dict.
    """

    shard: str
    requests: Sequence[Request]
    deadline: float  # On the monotonic clock.
    on_done: Callable[["ShardBatch"], None]
    call_token: str | None = None  # The caller can cancel the batch by this token.
    deferred_jobs: dict[int, DeferredJob] = field(default_factory=dict)
    decisions: dict[int, Decision] = field(default_factory=dict)
    failure: Failed | None = None
    timed_out: bool = False  # True if a worker was sent the batch and never replied.
    last_error: str | None = None
    # The remaining fields are recorded in the decision history, which the `why` command prints.
    last_worker: str | None = None
    send_count: int = 0
    traces: dict[int, tuple[str | None, int, bytes]] = field(default_factory=dict)

    def trace(self, index: int) -> tuple[str | None, int, bytes]:
        """Return the request's last worker, the number of sends that got no decision, and the encoded host scores."""
        return self.traces.get(index) or (self.last_worker, self.send_count, b"")

    def unanswered_indexes(self) -> list[int]:
        indexes = range(len(self.requests))
        return [index for index in indexes if index not in self.decisions and index not in self.deferred_jobs]
