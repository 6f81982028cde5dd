"""Where a bid would go if some tenants were gone. They are taken out of the table, and the real filters are asked."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import msgspec
import numpy as np

from shardsched.engine.queue.gang_planner import GangPlanner, RoomForAll, capacity_of, draws_on, has_parts
from shardsched.engine.table.columns import Mask
from shardsched.model.fleet import PlacedInstance, Plan
from shardsched.model.request import Request

_NODES_TRIED = 20


class Gap:
    """One instance that has no host. `need` is what its node must have free."""

    def __init__(self, bidder: GangPlanner, request: Request, steps: Sequence[RoomForAll]) -> None:
        self.hosts, self.request = bidder.hosts, request
        self.need = {name: n for name, n in (steps[0].amounts if steps else request.resources).items() if n}
        self.eligible = bidder.eligible(request)
        self._engine, self._steps = bidder.engine(request), steps

    def shortfall(self, row: int) -> dict[str, float]:
        return {name: short for name, amount in self.need.items() if (short := amount - self.hosts.free(name)[row]) > 0}

    def fits(self, row: int) -> bool:
        return bool(self._engine.passing(self.request, self._steps)[row])


class PreemptionDryRun:
    """`out` are the tenants that the table does not count for now, by name."""

    def __init__(self, bidder: GangPlanner) -> None:
        self._bidder = bidder
        self.out: dict[str, PlacedInstance] = {}

    def take_out(self, tenants: Iterable[PlacedInstance]) -> None:
        for tenant in tenants:
            self.out[tenant.instance] = tenant
            self._count(tenant, -1)

    def put_back(self, tenants: Iterable[PlacedInstance]) -> None:
        for tenant in tenants:
            self._count(self.out.pop(tenant.instance), 1)

    def place(self, requests: Sequence[Request], make_room: Callable[[Gap], bool]) -> list[Plan] | None:
        """Instance by instance, with `make_room` taking tenants out for each that has no host. No plan is counted."""
        bidder = self._bidder
        # Those with the fewest hosts choose first, and those that need another's company last.
        ordered = sorted(requests, key=lambda each: (draws_on(each, requests), bidder.eligible(each).sum()))
        singles = [msgspec.structs.replace(each, instances=(name,)) for each in ordered for name in each.instances]
        plans: list[Plan] = []
        try:
            for index, single in enumerate(singles):
                steps = bidder.room_for_all(singles, index)
                outcome = bidder.decide(single, steps)
                if not isinstance(outcome, Plan) and make_room(Gap(bidder, single, steps)):
                    outcome = bidder.decide(single, steps)
                if not isinstance(outcome, Plan):
                    return None
                plans.append(outcome)
        finally:
            bidder.withdraw(plans)
        picks = {plan.request.instances[0]: plan.picks[0] for plan in plans}
        return [Plan(request, tuple(picks[name] for name in request.instances)) for request in requests]

    def _count(self, tenant: PlacedInstance, times: int) -> None:
        hosts = self._bidder.hosts
        if node := hosts.node_with(tenant.node_id):
            hosts.add(node, tenant.request, times, tenant.assignment)


@contextmanager
def clearing(bidder: GangPlanner) -> Iterator[PreemptionDryRun]:
    """The table is as it was afterwards."""
    cleared = PreemptionDryRun(bidder)
    try:
        yield cleared
    finally:
        cleared.put_back(list(cleared.out.values()))


def drained(
    bidder: GangPlanner, requests: Sequence[Request], tenants_on: Callable[[int], Sequence[PlacedInstance]]
) -> list[Plan] | None:
    """The nodes that are nearest to having room, on which a request that has waited long keeps what comes free."""
    hosts = bidder.hosts

    def make_room(gap: Gap) -> bool:
        # Its own group may well outlast it, so it waits for members to go only if nothing else would do.
        group = gap.request.group
        may_outwait = group is not None and group.policy != "affinity"
        return clear(gap, gap.request.group_key) or (may_outwait and clear(gap, None))

    def clear(gap: Gap, spared_group: str | None) -> bool:
        for row in _nearest(gap, gap.eligible & ~hosts.holding, gap.need)[:_NODES_TRIED]:
            taken: list[PlacedInstance] = []
            for tenant in tenants_on(hosts.nodes[row].id):
                is_fellow = spared_group and tenant.request.group_key == spared_group
                if tenant.instance not in cleared.out and not is_fellow:
                    taken.append(tenant)
                    cleared.take_out([tenant])
                    if gap.fits(row):
                        return True
            cleared.put_back(taken)
        return False

    with clearing(bidder) as cleared:
        return cleared.place(requests, make_room)


def _nearest(gap: Gap, among: Mask, need: Mapping[str, int]) -> list[int]:
    """The rows that are short of room and large enough, by the share of themselves that would have to come free."""
    distance = np.zeros(len(gap.hosts))
    for name, amount in need.items():
        capacity = capacity_of(gap.hosts, name)
        among = among & (capacity >= amount)
        distance = np.maximum(distance, (amount - gap.hosts.free(name)) / np.maximum(capacity, 1))
    rows = np.flatnonzero(among & ((distance > 0) | has_parts(gap.hosts)))
    nearest: list[int] = rows[np.argsort(distance[rows], kind="stable")].tolist()
    return nearest
