"""Finds the shards whose weighers spread instances. In such a shard, packing would work against the scheduler."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from shardsched.engine.scoring.scorer import ScoreBreakdown, ScoreCaches, Scorer
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts.fleet import NodeUsage, ShardDelta
from shardsched.model.requests.request import Request
from shardsched.planning.rebalance.planned_fleet import PlannedFleet


def spreading_shards(fleet: PlannedFleet) -> Iterator[str]:
    """Yield each shard whose weighers prefer an empty host to a half-full one.

    The test scores two copies of a node that is in use. A shard with no instances, or with only one node, is skipped.
    """
    for shard, state in fleet.shards.items():
        in_use = (node for node in state.hosts.nodes if fleet.instances_on[node.host])
        if len(state.hosts) < 2 or (node := next(in_use, None)) is None:
            continue
        half = NodeUsage({name: resource.total // 2 for name, resource in node.resources.items()}, instances=1)
        hosts = HostTable()
        hosts.apply(ShardDelta((replace(node, id=0), replace(node, id=1)), {0: NodeUsage(), 1: half}))
        request = Request(("example",), dict.fromkeys(node.resources, 1))
        scorer = Scorer(hosts, request, state.engine().framework.weighers, ScoreCaches(), None)
        (empty, half_full), _ = scorer.score(request, np.ones(2, bool), ScoreBreakdown())
        if empty > half_full:
            yield shard
