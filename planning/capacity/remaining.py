"""Counts how many more copies of a request fit, by placing copies in a sandbox until one is refused."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Final

import msgspec
from msgspec.structs import replace

from shardsched.model import limits
from shardsched.model.decision import Failed, FunnelStep, Placed, Refused
from shardsched.model.errors import ErrorCode
from shardsched.model.request import Request
from shardsched.planning.sandbox import GENERATED_NAME, Sandbox

# Counting by placement stops at this many instances, because a very small request might never fill the fleet.
MAX_PLACED: Final = 200_000
_FIRST_BATCH_SIZE: Final = 16


class Capacity(msgspec.Struct, frozen=True):
    instance: str  # The request's first instance.
    fits: int  # The number of whole copies of the request that fit.
    instances: int
    by_shard: dict[str, int]  # How many of the copies would go to each shard.
    limited_by: str | None  # The resource or rule that excludes the most hosts.
    stopped: dict[str, int]  # How many hosts each resource or rule excludes.
    message: str
    at_least: bool = False  # True if counting ended before the fleet was full.


def capacity(sandbox: Sandbox, request: Request, advance: Callable[[int], None]) -> Capacity:
    """Fill the sandbox with copies of the request and count them. `advance` receives the number placed per batch."""
    name = request.instances[0]
    size = len(request.instances)
    template = replace(sandbox.with_overhead(request), gang=None, lease=None)

    def copy() -> Request:
        return replace(template, id=sandbox.new_name(), instances=tuple(sandbox.new_name() for _ in range(size)))

    before = _hosts_removed_by_step(sandbox, copy())
    by_shard: Counter[str] = Counter()
    batch, placed = _FIRST_BATCH_SIZE, 0
    while placed < MAX_PLACED:
        decisions = sandbox.schedule([copy() for _ in range(batch)])
        by_shard.update(decision.shard for decision in decisions if isinstance(decision, Placed))
        advance(sum(isinstance(decision, Placed) for decision in decisions))
        if not isinstance(last := decisions[-1], Placed):
            removed = _limiting_steps(before, _hosts_removed_by_step(sandbox, copy()), last)
            message = GENERATED_NAME.sub("the next", last.message)
            fits = by_shard.total()
            return Capacity(name, fits, fits * size, dict(by_shard), next(iter(removed), None), removed, message)
        if batch == _FIRST_BATCH_SIZE and size == 1:
            by_shard += _fill_by_arithmetic(sandbox, copy())
        placed += batch * size
        batch = max(1, min(2 * batch + 1, limits.REQUESTS_PER_CALL // size))
    fits = by_shard.total()
    return Capacity(name, fits, fits * size, dict(by_shard), None, {}, "more would fit", at_least=True)


def _fill_by_arithmetic(sandbox: Sandbox, request: Request) -> Counter[str]:
    """Fill shards by calculation where the hosts' capacities are independent. Return the copies added per shard."""
    [(routed, shards)] = sandbox.route_all([request])
    copies_by_shard: Counter[str] = Counter()
    if routed.project in sandbox.settings.router.quotas:
        return copies_by_shard
    for shard, state in sandbox.shards().items():
        if shard in shards and (capacities := state.engine(routed.profile).instance_capacity(routed)) is not None:
            node_capacities = zip(state.hosts.nodes, capacities.tolist(), strict=True)
            counts = {node.id: int(fits) for node, fits in node_capacities if fits}
            sandbox.database.add_usage(counts, routed.resources)
            copies_by_shard[shard] = sum(counts.values())
    return copies_by_shard


def _hosts_removed_by_step(sandbox: Sandbox, request: Request) -> Counter[str]:
    """Count the hosts that each filter step removes, over all shards that the request may be routed to."""
    [(routed, shards)] = sandbox.route_all([request])
    removed: Counter[str] = Counter()
    for shard in shards:
        trial = sandbox.explain_in(shard, routed)
        for before, after in itertools.pairwise(trial.funnel):
            removed[after.step] += before.left - after.left
    return removed


def _limiting_steps(before: Counter[str], after: Counter[str], refusal: Refused | Failed) -> dict[str, int]:
    """Return the filter steps that remove more hosts after the fill than before it, largest increase first.

    If there is no such step, return the last filter step of the refusal.
    """
    funnel: Sequence[FunnelStep] = refusal.funnel if isinstance(refusal, Refused) else ()
    if refusal.error is ErrorCode.NO_VALID_HOST and (increases := after - before):
        return dict(increases.most_common())
    return {funnel[-1].step: funnel[-2].left if len(funnel) > 1 else 0} if funnel else {}
