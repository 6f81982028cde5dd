"""Calculates a lower bound on how many hosts to add so that requests fit. The planner can skip smaller numbers."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Final

import numpy as np

from shardsched.engine.framework.colocation import count_fitting
from shardsched.model.requests.request import Request
from shardsched.planning.sandbox import Sandbox
from shardsched.shards.state.shard_state import ShardState

# A shape is a request without its id and instance names. Only the shapes with the most instances are counted, because
# the other shapes would seldom raise the bound.
_SHAPES_COUNTED: Final = 8


class AddedHostsLowerBound:
    """Finds a lower bound on how many copies of a set of hosts (such as one host of each type) the fleet needs.

    The caller must first add empty copies of the set to the sandbox, so that this class can measure how many instances
    fit on one copy. `copies` is the number of those copies, and `added_hosts` names their hosts.
    """

    def __init__(self, sandbox: Sandbox, added_hosts: Collection[str], copies: int) -> None:
        self._sandbox, self._copies = sandbox, copies
        self._states: Mapping[str, ShardState] = sandbox.shards()
        self._is_added = {shard: state.hosts.named(added_hosts) for shard, state in self._states.items()}

    def fewest_copies(self, requests: Iterable[Request]) -> float:
        """Return a lower bound on the copies of the set that the requests need, or infinity if no number is enough."""
        examples: dict[bytes, Request] = {}
        instances: Counter[bytes] = Counter()
        for request in requests:
            examples[request.shape] = request
            instances[request.shape] += len(request.instances)
        commonest = instances.most_common(_SHAPES_COUNTED)
        return max((self._copies_for_shape(examples[shape], count) for shape, count in commonest), default=0)

    def _copies_for_shape(self, example: Request, instances: int) -> float:
        [(request, shards)] = self._sandbox.route_all([self._sandbox.with_overhead(example)])
        fit_on_added = fit_on_existing = 0.0
        for shard in self._states.keys() & set(shards):
            hosts, engine = self._states[shard].hosts, self._states[shard].engine(request.profile)
            if (fit_per_node := engine.instance_capacity(request)) is None:
                by_resources = count_fitting(hosts, hosts.free, request.resources)
                fit_per_node = np.where(engine.eligible_nodes(request), by_resources, 0)
            # Waivers exempt a request from some checks, which may include its group's limit of instances per host.
            group_limit = None if request.waivers or not request.group else request.group.host_limit
            fit_per_node = np.minimum(fit_per_node, group_limit or instances)
            fit_on_added += fit_per_node[self._is_added[shard]].sum()
            fit_on_existing += fit_per_node[~self._is_added[shard]].sum()
        if fit_on_existing >= instances:
            return 0
        return math.ceil((instances - fit_on_existing) * self._copies / fit_on_added) if fit_on_added else math.inf
