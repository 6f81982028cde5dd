"""The unit of work between a caller's thread and a shard's queue."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from shardsched.db.services.worker_registrations import LiveWorker
from shardsched.model.decision import Decision, Failed
from shardsched.model.request import Request


@dataclass(eq=False)
class ShardBatch:
    """One call's requests for one shard, which are decided in order. `deadline` is on the monotonic clock.

    When `done` is called, each request has an answer or a receipt, or else `failure` says why some have neither.
    `later` has the receipts, each with the worker that kept the request. A parcel that is submitted with some, all of
    one worker, fetches their answers. It is done once it has any, and a request that the worker gave up has nothing.
    `call` is the token by which the caller can cancel it.
    `timed_out` records that a worker was sent them and never answered.
    The fields from `worker` on are for the history: `notes` has who answered each request, and that worker's note.
    """

    shard: str
    requests: Sequence[Request]
    deadline: float
    done: Callable[["ShardBatch"], None]
    call: str | None = None
    answers: dict[int, Decision] = field(default_factory=dict)
    later: dict[int, tuple[LiveWorker, str]] = field(default_factory=dict)
    failure: Failed | None = None
    timed_out: bool = False
    last_trouble: str | None = None
    worker: str | None = None
    flights: int = 0
    notes: dict[int, tuple[str | None, int, bytes]] = field(default_factory=dict)

    def story(self, index: int) -> tuple[str | None, int, bytes]:
        """The last worker that was sent the request, how often it was taken back from one, and the note on it."""
        return self.notes.get(index) or (self.worker, self.flights, b"")

    def unanswered(self) -> list[int]:
        return [index for index in range(len(self.requests)) if index not in self.answers and index not in self.later]
