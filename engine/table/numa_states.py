"""Groups a table's nodes by NUMA state, so that each distinct state is fitted only once."""

import functools
from collections.abc import Hashable

from shardsched.engine.columns import Mask
from shardsched.engine.numa.demand import NumaDemand
from shardsched.engine.numa.host_state import HostNumaState, numa_state_of
from shardsched.engine.numa.layouts import fits
from shardsched.engine.table.host_table import HostTable
from shardsched.engine.table.state_cache import StateCache
from shardsched.model.hosts.fleet import Node, NodeUsage
from shardsched.model.numa.topology import PoolSizes


def numa_states(hosts: HostTable, sizes: PoolSizes | None) -> StateCache[HostNumaState | None]:
    def describe(node: Node, usage: NodeUsage) -> tuple[Hashable, HostNumaState | None]:
        state = numa_state_of(node, usage, sizes)
        return state and state.equivalence_key, state

    return hosts.distinct_states((numa_states, sizes), describe)


def fits_when_empty(hosts: HostTable, demand: NumaDemand, sizes: PoolSizes | None) -> Mask:
    """Return the nodes whose topology could take the demand if they had no instances."""
    key = (fits_when_empty, demand, sizes)
    state_fits = functools.cache(lambda state: fits(state, demand))
    return hosts.where(key, lambda node: state_fits(numa_state_of(node, NodeUsage(), sizes)))
