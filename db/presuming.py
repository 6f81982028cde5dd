"""Claiming on what a worker already knows, which saves a lone request two round trips.

The claim is judged on the worker's copy of its nodes. It then locks and reads them, and the heads of the shard's
streams, in the same round trip as its writes, and is undone unless all is as presumed.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardsched.api.fleet import Plan, Usage
from shardsched.db import changes, node_locks
from shardsched.db.documents import decode_usage, encode
from shardsched.db.node_locks import LockedNode
from shardsched.db.pipeline import Pipeline, Reply


class Outdated(Exception):
    """The ledger is not as presumed, so the transaction must be undone."""


class Presumption(NamedTuple):
    """The shard's heads as the worker last knew them, and the use of the plans' nodes with the plans counted."""

    heads: Mapping[str, int]
    usage: Mapping[int, Usage]

    def nodes(self, shard: str, plans: Sequence[Plan]) -> dict[int, LockedNode]:
        """As they were before the plans, and the caller's own to change."""
        usage = {node_id: decode_usage(encode(each)) for node_id, each in self.usage.items()}
        nodes = {}
        for plan in plans:
            for pick in plan.picks:
                node, before = pick.node, usage[pick.node.id]
                before.add(plan.request.resources, -1)
                before.assign(pick.assignment, -1)
                nodes[node.id] = LockedNode(shard, node.enabled, node.version, node.resources, before)
        return nodes

    def verify(self, pipeline: Pipeline, shard: str, plans: Sequence[Plan]) -> None:
        """Raises Outdated, at the latest when the pipeline is flushed."""

        def check_nodes(reply: Reply) -> None:
            if node_locks.decoded(reply.rows) != self.nodes(shard, plans):
                raise Outdated

        def check_heads(reply: Reply) -> None:
            if dict(reply.rows) != self.heads:
                raise Outdated

        pipeline.run(node_locks.locking(pipeline.dialect, list(self.usage)), check_nodes)
        pipeline.run(changes.reading_heads(pipeline.dialect, shard), check_heads)
