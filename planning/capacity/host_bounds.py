"""Calculates a lower bound on the hosts that requests need, so that a plan skips the trials that must fail."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Final

import numpy as np

from shardsched.engine.framework.colocation import count_fitting
from shardsched.model.requests.request import Request
from shardsched.planning.sandbox import Sandbox
from shardsched.shards.state import ShardState

# Only the shapes with the most instances are counted, because the others would seldom raise the bound.
_SHAPES_COUNTED: Final = 8


class HostBounds:
    """Calculates how many sets of new hosts a list of requests needs at least.

    The sandbox must already contain `copies` identical sets of new, empty hosts. `added` has their names.
    """

    def __init__(self, sandbox: Sandbox, added: Collection[str], copies: int) -> None:
        self._sandbox, self._copies = sandbox, copies
        self._states: Mapping[str, ShardState] = sandbox.shards()
        self._is_added = {shard: state.hosts.named(added) for shard, state in self._states.items()}

    def fewest_copies(self, requests: Iterable[Request]) -> float:
        """Return a lower bound on the sets of new hosts that the requests need, or infinity if no number is enough."""
        examples: dict[bytes, Request] = {}
        instances: Counter[bytes] = Counter()
        for request in requests:
            examples[request.shape] = request
            instances[request.shape] += len(request.instances)
        return max((self._for_shape(examples[it], n) for it, n in instances.most_common(_SHAPES_COUNTED)), default=0)

    def _for_shape(self, example: Request, instances: int) -> float:
        [(request, shards)] = self._sandbox.route_all([self._sandbox.with_overhead(example)])
        on_added = on_others = 0.0
        for shard in self._states.keys() & set(shards):
            hosts, engine = self._states[shard].hosts, self._states[shard].engine(request.profile)
            if (fitting := engine.instance_capacity(request)) is None:
                by_resources = count_fitting(hosts, hosts.free, request.resources)
                fitting = np.where(engine.eligible_nodes(request), by_resources, 0)
            limit = None if request.waivers or not request.group else request.group.host_limit
            fitting = np.minimum(fitting, limit or instances)
            on_added += fitting[self._is_added[shard]].sum()
            on_others += fitting[~self._is_added[shard]].sum()
        if on_others >= instances:
            return 0
        return math.ceil((instances - on_others) * self._copies / on_added) if on_added else math.inf
