"""Weighers that score the exact CPUs, memory and devices (the layout) that an instance would get on each host."""

from collections.abc import Hashable, Sequence

import numpy as np

from shardsched.engine.columns import Mask, Vector
from shardsched.engine.lru_cache import LruCache
from shardsched.engine.numa.demand import demand_of
from shardsched.engine.numa.host_state import HostNumaState, free_amounts, numa_state_of
from shardsched.engine.numa.layouts import best_layouts, layouts_meeting_most_preferences
from shardsched.engine.numa.request_mix import MixSnapshot, RequestType, request_type_of
from shardsched.engine.plugins.base import Weigher
from shardsched.engine.table.host_table import HostTable
from shardsched.engine.table.numa_states import numa_states
from shardsched.model.hosts.fleet import Node, NodeUsage
from shardsched.model.numa.topology import VCPU
from shardsched.model.plugins import Option, Rules
from shardsched.model.requests.request import Request

_MAX_CACHED_STATES = 16_384

# A node's NUMA state, and its free amount of each resource class.
StateAndFree = tuple[HostNumaState | None, dict[str, int]]


class _TopologyWeigher(Weigher):
    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self._pool_sizes = rules.pool_sizes  # How many CPUs of each host are for exclusive and for shared use.


class TopologyPreferenceWeigher(_TopologyWeigher):
    """Scores a host by the fraction of the request's CPU and memory preferences that it can meet.

    A CPU pool's burst (its optional extra CPUs) counts as one preference.
    """

    multiplier_option = "topology_preference_weight_multiplier"
    options = (Option(multiplier_option, float, 10.0, "The weight of meeting a request's CPU pool preferences."),)

    def applies(self, request: Request) -> bool:
        return (demand := demand_of(request)) is not None and demand.has_preferences

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        if (demand := demand_of(request)) is None:
            return np.zeros(len(hosts))
        preference_count = len(demand.preferences) + len(demand.bursts)

        def fraction_met(state: HostNumaState | None) -> float:
            return (
                1 - layouts_meeting_most_preferences(state, demand).unmet_preferences / preference_count
                if state
                else 0.0
            )

        states = numa_states(hosts, self._pool_sizes)
        return states.evaluate(
            (layouts_meeting_most_preferences, demand), lambda distinct: [*map(fraction_met, distinct)]
        )

    def normalise(self, raw: Vector, passed: Mask) -> Vector:
        return raw


class FragmentationWeigher(_TopologyWeigher):
    """Prefers the hosts that would lose the least usable capacity (free capacity that typical requests can use)."""

    multiplier_option = "fragmentation_weight_multiplier"
    options = (Option(multiplier_option, float, 1.0, "The weight of leaving capacity that typical requests can use."),)

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        pool_sizes, mix, request_type = self._pool_sizes, hosts.request_mix.snapshot, request_type_of(request)
        representatives: LruCache[HostNumaState] = LruCache(_MAX_CACHED_STATES)

        def describe(node: Node, usage: NodeUsage) -> tuple[Hashable, StateAndFree]:
            # Nodes with equivalent NUMA states share one state object. Their layouts are then computed only once, even
            # if the nodes have different amounts in `free`.
            actual, free = numa_state_of(node, usage, pool_sizes), free_amounts(node, usage)
            state = actual and representatives.get(actual.equivalence_key, lambda: actual)
            return (state and state.equivalence_key, *free.items()), (state, free)

        states = hosts.distinct_states((FragmentationWeigher, pool_sizes), describe)
        return states.evaluate(request_type, lambda distinct: _usable_capacity_change(mix, request_type, distinct), mix)


def _usable_capacity_change(mix: MixSnapshot, request_type: RequestType, states: Sequence[StateAndFree]) -> Vector:
    """Return, for each state, how the best layout changes the capacity that typical requests can use."""
    free = mix.amounts([amounts for _, amounts in states])
    outcomes_by_state = [_states_after(state, request_type) for state, _ in states]
    counts = [len(outcomes) for outcomes in outcomes_by_state]
    free_after = np.repeat(free - mix.amounts([dict(request_type.resources)]), counts, axis=0)
    usable_after = mix.usable_capacity([state for outcomes in outcomes_by_state for state in outcomes], free_after)
    # `usable_after` has `counts[i]` consecutive values for state i. Take the highest of each state's values.
    best = np.maximum.reduceat(usable_after, np.cumsum([0, *counts[:-1]]))
    change: Vector = np.round(best - mix.usable_capacity([state for state, _ in states], free), 9)
    return change


def _states_after(state: HostNumaState | None, request_type: RequestType) -> Sequence[HostNumaState | None]:
    """Return the state after each possible layout. If none fits, return the current state as a placeholder."""
    if state is None:
        return (None,)
    if request_type.demand is None:
        return (state.with_assignment(None, dict(request_type.resources).get(VCPU, 0)),)
    return [outcome.state_after for outcome in best_layouts(state, request_type.demand)] or (state,)
