"""Weighers that look at how an instance would be laid out on each host."""

from collections.abc import Hashable, Sequence

import numpy as np

from shardsched.engine.filters.parts import rooms
from shardsched.engine.framework.plugins import Weigher
from shardsched.engine.numa.demand import demand_of
from shardsched.engine.numa.layouts import layouts, outcomes
from shardsched.engine.numa.request_mix import Outlook, RequestType, kind_of
from shardsched.engine.table.columns import LruCache, Mask, Vector
from shardsched.engine.table.host_table import HostTable
from shardsched.model.fleet import Node, NodeUsage
from shardsched.model.numa.host_state import HostNumaState, free_amounts, numa_state_of
from shardsched.model.numa.topology import VCPU
from shardsched.model.plugins import Option, Rules
from shardsched.model.request import Request

_ROOMS_KEPT = 16_384

State = tuple[HostNumaState | None, dict[str, int]]


class _PartWeigher(Weigher):
    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self._sizes = rules.pool_sizes


class TopologyPreferenceWeigher(_PartWeigher):
    """The share that a host can meet of what the request prefers of its CPUs and memory, bursts among it."""

    multiplier_option = "topology_preference_weight_multiplier"
    options = (Option(multiplier_option, float, 10.0, "How much a request's preferences for its CPU pools count."),)

    def applies(self, request: Request) -> bool:
        return (demand := demand_of(request)) is not None and demand.choosy

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        if (demand := demand_of(request)) is None:
            return np.zeros(len(hosts))
        wished = len(demand.wishes) + len(demand.bursts)

        def met(room: HostNumaState | None) -> float:
            return 1 - layouts(room, demand).missed / wished if room else 0.0

        return rooms(hosts, self._sizes).answers((layouts, demand), lambda some: [*map(met, some)])

    def normalise(self, raw: Vector, passed: Mask) -> Vector:
        return raw


class FragmentationWeigher(_PartWeigher):
    """How the instance would change what the requests that usually come can use of the host. It is at most 0."""

    multiplier_option = "fragmentation_weight_multiplier"
    options = (Option(multiplier_option, float, 1.0, "How much it counts to leave room that usual requests can use."),)

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        sizes, outlook, kind = self._sizes, hosts.mix.outlook, kind_of(request)
        typical: LruCache[HostNumaState] = LruCache(_ROOMS_KEPT)

        def describe(node: Node, usage: NodeUsage) -> tuple[Hashable, State]:
            # One room stands for all that are like it, so that it is laid out once whatever else their hosts have free.
            own, free = numa_state_of(node, usage, sizes), free_amounts(node, usage)
            room = own and typical.get(own.likeness, lambda: own)
            return (room and room.likeness, *free.items()), (room, free)

        states = hosts.alike((FragmentationWeigher, sizes), describe)
        return states.answers(kind, lambda some: _change(outlook, kind, some), since=outlook)


def _change(outlook: Outlook, kind: RequestType, states: Sequence[State]) -> Vector:
    """For each state, what its best layout does to its worth."""
    free = outlook.amounts([amounts for _, amounts in states])
    afters = [_afters(room, kind) for room, _ in states]
    counts = [len(each) for each in afters]
    left = np.repeat(free - outlook.amounts([dict(kind.resources)]), counts, axis=0)
    worth = outlook.worth([after for each in afters for after in each], left)
    best = np.maximum.reduceat(worth, np.cumsum([0, *counts[:-1]]))
    change: Vector = np.round(best - outlook.worth([room for room, _ in states], free), 9)
    return change


def _afters(room: HostNumaState | None, kind: RequestType) -> Sequence[HostNumaState | None]:
    """A host that does not fit needs a score too, although nobody reads it."""
    if room is None:
        return (None,)
    if kind.demand is None:
        return (room.after(None, dict(kind.resources).get(VCPU, 0)),)
    return [outcome.after for outcome in outcomes(room, kind.demand)] or (room,)
