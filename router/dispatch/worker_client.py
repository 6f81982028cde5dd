"""The interface through which a router calls workers."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from shardsched.db.services.worker_registrations import LiveWorker, LiveWorkers
from shardsched.model.decision import Failed, Refused, ShardTrial
from shardsched.model.queue.proposals import BindRequest, ProposeRequest, ProposeResponse
from shardsched.model.requests.request import Request
from shardsched.rpc.protocol import BatchRequest, BatchResponse


class WorkerClient(Protocol):
    """Calls workers over the broker or inside this process. Each method raises Unreachable if it gets no reply."""

    def list_workers(self, needed_shards: Collection[str]) -> LiveWorkers:
        """Return the live workers. `needed_shards` have work waiting, so a local client starts workers for them."""

    def schedule(self, worker: LiveWorker, batch: BatchRequest, timeout: float) -> BatchResponse: ...

    def collect(self, worker: LiveWorker, job_ids: Sequence[str], timeout: float) -> BatchResponse:
        """Wait until a job ends or time runs out, and return the state of the jobs.

        A job is a request that `schedule` left unfinished.
        """

    def explain(
        self, worker: LiveWorker, request: Request, timeout: float, host: str | None = None
    ) -> ShardTrial | Failed: ...

    def propose(self, worker: LiveWorker, message: ProposeRequest, timeout: float) -> ProposeResponse: ...

    def bind(self, worker: LiveWorker, message: BindRequest, timeout: float) -> dict[str, Refused | Failed]:
        """Run the permit and bind plugins of proposed plans. Return the failures, by the plan's id (binding token)."""

    def finish(self, worker: LiveWorker, placed: Mapping[str, bool], timeout: float) -> None:
        """Tell the worker whether each proposed plan was placed. The keys of `placed` are binding tokens."""
