"""How a router reaches workers."""

from collections.abc import Collection
from typing import Protocol

from shardsched.api.decision import Failed, ShardTrial
from shardsched.api.request import Request
from shardsched.api.rpc import Answers, Batch
from shardsched.db.leases import LiveWorker, Roster


class Workers(Protocol):
    """Over the broker, or inside this process. Each method raises Unreachable when it gets no answer."""

    def roster(self, needed: Collection[str]) -> Roster:
        """Who is alive. `needed` are shards that have work waiting."""

    def schedule(self, worker: LiveWorker, batch: Batch, timeout: float) -> Answers: ...

    def explain(self, worker: LiveWorker, request: Request, timeout: float) -> ShardTrial | Failed: ...
