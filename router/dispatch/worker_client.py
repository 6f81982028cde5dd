"""How a router reaches workers."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from shardsched.db.services.worker_registrations import LiveWorker, LiveWorkers
from shardsched.model.decision import Failed, Refused, ShardTrial
from shardsched.model.queue.proposals import ProposeRequest, ProposeResponse
from shardsched.model.request import Request
from shardsched.rpc.protocol import BatchRequest, BatchResponse


class WorkerClient(Protocol):
    """Over the broker, or inside this process. Each method raises Unreachable when it gets no answer."""

    def roster(self, needed: Collection[str]) -> LiveWorkers:
        """Who is alive. `needed` are shards that have work waiting."""

    def schedule(self, worker: LiveWorker, batch: BatchRequest, timeout: float) -> BatchResponse: ...

    def collect(self, worker: LiveWorker, receipts: Sequence[str], timeout: float) -> BatchResponse:
        """Returns when the worker has done with one of the requests that it kept, or after the timeout."""

    def explain(self, worker: LiveWorker, request: Request, timeout: float) -> ShardTrial | Failed: ...

    def propose(self, worker: LiveWorker, ask: ProposeRequest) -> ProposeResponse: ...

    def bind(self, worker: LiveWorker, pledges: Sequence[str], timeout: float) -> dict[str, Refused | Failed]:
        """Run the permits and binds of offered plans, and say which did not succeed."""

    def conclude(self, worker: LiveWorker, placed: Mapping[str, bool], timeout: float) -> None:
        """Tell whether each pledged plan was placed."""
