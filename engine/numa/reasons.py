"""Explains why an instance does not fit a host: the NUMA node, the resource, the amount needed and the amount free.

Here a node is always a NUMA node, and a pool is a named set of CPUs that the request asks for.
"""

import math
from collections.abc import Iterator

from shardsched.engine.numa.cpus import TieBreaks
from shardsched.engine.numa.demand import NumaDemand, PoolDemand
from shardsched.engine.numa.devices import matching_devices
from shardsched.engine.numa.host_state import HostNumaState, describe_memory
from shardsched.engine.numa.memory import interleaved_over
from shardsched.engine.numa.search import LayoutSearch, eligible_cpus, exceeds_one_node
from shardsched.model.errors import quoted, suggestion
from shardsched.model.numa.topology import WHOLE_DEVICE, DevicesWanted

_MAX_NODES_LISTED = 8


def shortage(state: HostNumaState | None, demand: NumaDemand) -> str:
    """Return why the demand does not fit, as text that follows the host's name in a message."""
    if state is None:
        return "reports no `numa` topology"
    if state.violations:
        return state.violations[0]
    search = LayoutSearch(state, demand, demand, TieBreaks())
    if next(search.layouts(), None) is None and search.gave_up:
        return "has too many possible layouts to try them all, and none of those tried fits"
    if reason := next(_host_shortages(state, demand), None):
        return reason
    by_node = {node: next(_node_shortages(state, demand, node), "") for node in state.masks.nodes}
    reasons = [f"{reason} on NUMA node {node}" for node, reason in by_node.items() if reason]
    if not reasons:
        return _shared_set_shortage(state, demand)
    unlisted = len(reasons) - _MAX_NODES_LISTED
    more = f", and has shortages on {unlisted} more NUMA nodes" if unlisted > 0 else ""
    return f"has {', and '.join(reasons[:_MAX_NODES_LISTED])}{more}"


def _host_shortages(state: HostNumaState, demand: NumaDemand) -> Iterator[str]:
    """Yield the shortages of the host as a whole, which no choice of NUMA nodes can avoid."""
    topology = state.masks
    for wanted in demand.devices:
        if not matching_devices(topology, wanted):
            models = {device.model for device in topology.devices}
            yield f"has no device of the model {quoted(wanted.model)}{suggestion(wanted.model, models)}"
        free = {node: _devices_free(state, wanted, node) for node in topology.nodes}
        if (total_free := sum(free.values())) < wanted.count:
            most_milli = max(state.free_devices[device.id] for device in matching_devices(topology, wanted))
            emptiest = f"; the emptiest has {most_milli} thousandths free" if 0 < most_milli < wanted.milli else ""
            yield f"has {total_free} of the {_devices_text(wanted)} needed ({_by_node(free)}{emptiest})"
    if (system_cpus := sum(pool.cpus for pool in demand.pools if pool.type == "system")) > state.free_system_vcpus:
        yield f"has {state.free_system_vcpus} of the {system_cpus} reserved CPUs that system pools need"
    for pool in demand.pools:
        if pool.spread > len(topology.nodes):
            yield f"has {len(topology.nodes)} of the {pool.spread} NUMA nodes that {quoted(pool.name)} spreads over"
        if pool.type != "system" and _may_span_nodes(state, pool):
            free = {node: _cpus_free(state, pool, node) for node in topology.nodes}
            if sum(free.values()) < pool.cpus:
                yield f"has {sum(free.values())} of the {_cpus_text(pool, pool.cpus)} ({_by_node(free)})"
    # `free` counts huge pages. For ordinary memory, which has the page size 0, it counts megabytes.
    for page_kb, kilobytes in demand.memory:
        free = {node: state.free_memory.get((node, page_kb), 0) // (page_kb or 1024) for node in topology.nodes}
        if (page_kb or demand.policy != "preferred") and sum(free.values()) * (page_kb or 1024) < kilobytes:
            yield f"has {sum(free.values())} of the {describe_memory(kilobytes, page_kb)} needed ({_by_node(free)})"


def _node_shortages(state: HostNumaState, demand: NumaDemand, node: int) -> Iterator[str]:
    """Yield the shortages that keep one NUMA node from holding its share of the instance."""
    topology = state.masks
    pools = [pool for pool in demand.pools if pool.type != "system"]
    cpus_per_node = [(pool, math.ceil(pool.cpus / pool.spread)) for pool in pools if not _may_span_nodes(state, pool)]
    for pool, cpus in cpus_per_node:
        if (free := _cpus_free(state, pool, node)) < cpus:
            yield f"{free} of the {_cpus_text(pool, cpus)}"
    if any(pool.near_devices for pool in pools):
        for wanted in demand.devices:
            if (free := _devices_free(state, wanted, node)) < wanted.count:
                yield f"{free} of the {_devices_text(wanted)} needed near the CPUs"
    spread = max((pool.spread for pool in pools), default=1)
    if demand.policy != "preferred":
        for page_kb, kilobytes in demand.memory:
            uses_every_node = demand.policy == "interleaved" and spread == 1
            interleaved_nodes = interleaved_over(topology, page_kb, set()) if uses_every_node else None
            unit = page_kb or 1024
            node_count = len(interleaved_nodes) if interleaved_nodes else spread
            units_needed = math.ceil(kilobytes / (unit * node_count))
            free = state.free_memory.get((node, page_kb), 0) // unit
            if free < units_needed and (not interleaved_nodes or node in interleaved_nodes):
                yield f"{free} of the {describe_memory(units_needed * unit, page_kb)} needed"
    wanted_cpus = sum(cpus for _, cpus in cpus_per_node)
    if (free := state.unguaranteed_cpu_count_on(node)) < wanted_cpus:
        yield f"{free} of the {wanted_cpus} CPUs that the pools need together"


def _shared_set_shortage(state: HostNumaState, demand: NumaDemand) -> str:
    """Explain a failure when no NUMA node has a shortage. The usual cause is too few unpinned CPUs (the shared set)."""
    guaranteed = sum(count for _, count in state.shared_cpu_demands(demand.non_pool_vcpus))
    wanted = sum(pool.cpus for pool in demand.pools if pool.type != "system")
    free = {node: (cpus & state.shared_cpus).bit_count() for node, cpus in state.masks.nodes.items()}
    if wanted and guaranteed:
        supply = f"has {sum(free.values())} CPUs in its shared set ({_by_node(free)}) and must keep {guaranteed}"
        return f"{supply} for unpinned vCPUs, so it cannot spare the {wanted} that the pools need"
    if guaranteed > sum(free.values()):
        return f"has {sum(free.values())} of the {guaranteed} shared CPUs that unpinned vCPUs need ({_by_node(free)})"
    return f"has enough for each part of the instance, but not for all at once (free CPUs {_by_node(free)})"


def _may_span_nodes(state: HostNumaState, pool: PoolDemand) -> bool:
    return not pool.same_cache and (pool.type == "shared" or exceeds_one_node(state.masks, pool))


def _cpus_free(state: HostNumaState, pool: PoolDemand, node: int) -> int:
    topology = state.masks
    pinnable = state.free_cpus_in_whole_cores if pool.needs_whole_cores else state.free_cpus
    usable = state.shared_cpus if pool.type == "shared" else pinnable
    cpu_sets = topology.caches[node] if pool.same_cache else (topology.nodes[node],)
    free = max(((cpus & usable & eligible_cpus(topology, pool)).bit_count() for cpus in cpu_sets), default=0)
    return min(free, state.unguaranteed_cpu_count_on(node))


def _devices_free(state: HostNumaState, wanted: DevicesWanted, node: int) -> int:
    devices = matching_devices(state.masks, wanted)
    return sum(device.node == node and state.free_devices[device.id] >= wanted.milli for device in devices)


def _cpus_text(pool: PoolDemand, count: int) -> str:
    words = [str(count), pool.type, pool.core_type, "CPUs", f"of {pool.min_mhz} MHz or more" if pool.min_mhz else None]
    words += ["in whole cores" if pool.needs_whole_cores else None, "in one cache cluster" if pool.same_cache else None]
    return f"{' '.join(filter(None, words))} that {quoted(pool.name)} needs"


def _devices_text(wanted: DevicesWanted) -> str:
    share = "whole" if wanted.milli == WHOLE_DEVICE else f"shares of {wanted.milli} thousandths of"
    return f"{wanted.count} {share} {quoted(wanted.model)} devices"


def _by_node(free: dict[int, int]) -> str:
    return ", ".join(f"{count} on NUMA node {node}" for node, count in list(free.items())[:_MAX_NODES_LISTED])
