"""Groups the host table's nodes by their free CPUs, memory and devices, so that a fit is tested once per group."""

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


def numa_states(hosts: HostTable, pool_sizes: PoolSizes | None) -> StateCache[HostNumaState | None]:
    """Return each node's NUMA state. `pool_sizes` divides a host's CPUs between exclusive and shared use."""

    def key_and_state(node: Node, usage: NodeUsage) -> tuple[Hashable, HostNumaState | None]:
        state = numa_state_of(node, usage, pool_sizes)
        return (state.equivalence_key if state else None), state

    return hosts.distinct_states((numa_states, pool_sizes), key_and_state)


def fits_when_empty(hosts: HostTable, demand: NumaDemand, pool_sizes: PoolSizes | None) -> Mask:
    """Return the nodes whose topology could take the demand if they had no instances."""
    cache_key = (fits_when_empty, demand, pool_sizes)
    state_fits = functools.cache(lambda state: fits(state, demand))
    return hosts.where(cache_key, lambda node: state_fits(numa_state_of(node, NodeUsage(), pool_sizes)))
