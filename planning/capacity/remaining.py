"""How many more of a request fit, found by placing copies of it until one is refused."""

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
from shardsched.planning.sandbox import MADE_UP_NAME, Sandbox

# Counting stops here unless the rest can be worked out, since a request can be too small to ever fill a fleet.
MOST_PLACED: Final = 200_000
_FIRST_TRY: Final = 16


class Capacity(msgspec.Struct, frozen=True):
    """Of the request whose first is `instance`. `fits` counts whole copies of it, and `by_shard` where they would go.

    `limited_by` is the resource or rule that stops the most hosts, and `stopped` has how many each one stops.
    `at_least` is set if the counting stopped first.
    """

    instance: str
    fits: int
    instances: int
    by_shard: dict[str, int]
    limited_by: str | None
    stopped: dict[str, int]
    message: str
    at_least: bool = False


def capacity(sandbox: Sandbox, request: Request, advance: Callable[[int], None]) -> Capacity:
    """It fills the sandbox. `advance` is told of the copies as they are counted."""
    name, size = request.instances[0], len(request.instances)
    shape = replace(sandbox.with_overhead(request), gang=None, lease=None)

    def copy() -> Request:
        return replace(shape, id=sandbox.new_name(), instances=tuple(sandbox.new_name() for _ in range(size)))

    before = _removed(sandbox, copy())
    by_shard: Counter[str] = Counter()
    batch, placed = _FIRST_TRY, 0
    while placed < MOST_PLACED:
        decisions = sandbox.schedule([copy() for _ in range(batch)])
        by_shard.update(decision.shard for decision in decisions if isinstance(decision, Placed))
        advance(sum(isinstance(decision, Placed) for decision in decisions))
        if not isinstance(last := decisions[-1], Placed):
            stopped = _what_ran_out(before, _removed(sandbox, copy()), last)
            message = MADE_UP_NAME.sub("the next", last.message)
            fits = by_shard.total()
            return Capacity(name, fits, fits * size, dict(by_shard), next(iter(stopped), None), stopped, message)
        if batch == _FIRST_TRY and size == 1:
            by_shard += _fill_by_arithmetic(sandbox, copy())
        placed, batch = placed + batch * size, max(1, min(2 * batch + 1, limits.REQUESTS_PER_CALL // size))
    fits = by_shard.total()
    return Capacity(name, fits, fits * size, dict(by_shard), None, {}, "there is room for more", at_least=True)


def _fill_by_arithmetic(sandbox: Sandbox, request: Request) -> Counter[str]:
    """Where no host's room depends on what goes elsewhere, take it all at once. Gives what each shard took."""
    [(routed, shards)] = sandbox.routed([request])
    taken: Counter[str] = Counter()
    if routed.project in sandbox.settings.router.quotas:
        return taken
    for shard, state in sandbox.shards().items():
        if shard in shards and (room := state.engine(routed.profile).instance_capacity(routed)) is not None:
            counts = {node.id: int(fits) for node, fits in zip(state.hosts.nodes, room.tolist(), strict=True) if fits}
            sandbox.database.add_usage(counts, routed.resources)
            taken[shard] = sum(counts.values())
    return taken


def _removed(sandbox: Sandbox, request: Request) -> Counter[str]:
    """How many hosts each step takes away, in all the shards that the request may go to."""
    [(routed, shards)] = sandbox.routed([request])
    removed: Counter[str] = Counter()
    for shard in shards:
        trial = sandbox.explain_in(shard, routed)
        for before, after in itertools.pairwise(trial.funnel):
            removed[after.step] += before.left - after.left
    return removed


def _what_ran_out(before: Counter[str], after: Counter[str], refusal: Refused | Failed) -> dict[str, int]:
    """The steps that came to stop more hosts, the most first. If nothing ever fitted, the one that left none."""
    funnel: Sequence[FunnelStep] = refusal.funnel if isinstance(refusal, Refused) else ()
    if refusal.error is ErrorCode.NO_VALID_HOST and (grown := after - before):
        return dict(grown.most_common())
    return {funnel[-1].step: funnel[-2].left if funnel[1:] else 0} if funnel else {}
