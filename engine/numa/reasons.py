"""Why an instance does not fit a host: the node, the resource, and what is needed against what is free."""

from collections.abc import Iterator

from shardsched.engine.numa.cpus import TieBreaks
from shardsched.engine.numa.demand import NumaDemand, PoolDemand
from shardsched.engine.numa.devices import of_model
from shardsched.engine.numa.memory import interleaved_over
from shardsched.engine.numa.search import LayoutSearch, eligible, too_large
from shardsched.model.errors import quoted, suggestion
from shardsched.model.numa.host_state import HostNumaState, describe_memory
from shardsched.model.numa.topology import WHOLE_DEVICE, DevicesWanted

_NODES_NAMED = 8


def shortage(room: HostNumaState | None, demand: NumaDemand) -> str:
    """The end of a sentence about a host that the demand does not fit."""
    if room is None:
        return "reports no `numa` topology"
    if room.violations:
        return room.violations[0]
    search = LayoutSearch(room, demand, demand, TieBreaks())
    if next(search.layouts(), None) is None and search.gave_up:
        return "has more ways to lay the instance out than are tried, and none of those tried fits"
    if lack := next(_of_host(room, demand), None):
        return lack
    lacks = [
        f"{lack} on NUMA node {node}" for node in room.masks.nodes if (lack := next(_of_node(room, demand, node), ""))
    ]
    if not lacks:
        return _shared_set(room, demand)
    more = f", and is short on {len(lacks) - _NODES_NAMED} more nodes" if len(lacks) > _NODES_NAMED else ""
    return f"has {', and '.join(lacks[:_NODES_NAMED])}{more}"


def _of_host(room: HostNumaState, demand: NumaDemand) -> Iterator[str]:
    """What no choice of nodes can mend."""
    machine = room.masks
    for wanted in demand.devices:
        if not of_model(machine, wanted):
            models = {slot.model for slot in machine.devices}
            yield f"has no device of the model {quoted(wanted.model)}{suggestion(wanted.model, models)}"
        free = {node: _devices_free(room, wanted, node) for node in machine.nodes}
        if sum(free.values()) < wanted.count:
            most = max(room.devices[slot.id] for slot in of_model(machine, wanted))
            emptiest = f"; the emptiest has {most} thousandths free" if 0 < most < wanted.milli else ""
            yield f"has {sum(free.values())} of the {_devices(wanted)} needed ({_by_node(free)}{emptiest})"
    if (system := sum(pool.cpus for pool in demand.pools if pool.type == "system")) > room.system_free:
        yield f"has {room.system_free} of the {system} reserved CPUs that system pools need"
    for pool in demand.pools:
        if pool.spread > len(machine.nodes):
            yield f"has {len(machine.nodes)} of the {pool.spread} NUMA nodes that {quoted(pool.name)} spreads over"
        if pool.type != "system" and _spans(room, pool):
            free = {node: _cpus_free(room, pool, node) for node in machine.nodes}
            if sum(free.values()) < pool.cpus:
                yield f"has {sum(free.values())} of the {_cpus(pool, pool.cpus)} ({_by_node(free)})"
    for size, kilobytes in demand.memory:
        free = {node: room.memory.get((node, size), 0) // (size or 1024) for node in machine.nodes}
        if (size or demand.policy != "preferred") and sum(free.values()) * (size or 1024) < kilobytes:
            yield f"has {sum(free.values())} of the {describe_memory(kilobytes, size)} needed ({_by_node(free)})"


def _of_node(room: HostNumaState, demand: NumaDemand, node: int) -> Iterator[str]:
    """What the node lacks for its share of the instance."""
    machine = room.masks
    pools = [pool for pool in demand.pools if pool.type != "system"]
    seated = [(pool, -(-pool.cpus // pool.spread)) for pool in pools if not _spans(room, pool)]
    for pool, cpus in seated:
        if (free := _cpus_free(room, pool, node)) < cpus:
            yield f"{free} of the {_cpus(pool, cpus)}"
    if any(pool.near for pool in pools):
        for wanted in demand.devices:
            if (free := _devices_free(room, wanted, node)) < wanted.count:
                yield f"{free} of the {_devices(wanted)} needed near the CPUs"
    spread = max((pool.spread for pool in pools), default=1)
    for size, kilobytes in demand.memory if demand.policy != "preferred" else ():
        over = interleaved_over(machine, size, set()) if demand.policy == "interleaved" and spread == 1 else None
        unit = size or 1024
        share = -(-kilobytes // unit // (len(over) if over else spread))
        if (not over or node in over) and (free := room.memory.get((node, size), 0) // unit) < share:
            yield f"{free} of the {describe_memory(share * unit, size)} needed"
    if (wanted_cpus := sum(cpus for _, cpus in seated)) > (free := room.unguaranteed_on(node)):
        yield f"{free} of the {wanted_cpus} CPUs that the pools need together"


def _shared_set(room: HostNumaState, demand: NumaDemand) -> str:
    owed = sum(count for _, count in room.guarantees(demand.plain))
    wanted = sum(pool.cpus for pool in demand.pools if pool.type != "system")
    free = {node: (cpus & room.shared).bit_count() for node, cpus in room.masks.nodes.items()}
    if wanted and owed:
        has = f"has {sum(free.values())} CPUs in its shared set ({_by_node(free)}) and must keep {owed} for their users"
        return f"{has}, so it cannot spare the {wanted} that the pools need"
    if owed > sum(free.values()):
        return f"has {sum(free.values())} of the {owed} shared CPUs that plain VCPU would need ({_by_node(free)})"
    return f"has enough for each part of the instance, but not for all at once (free CPUs {_by_node(free)})"


def _spans(room: HostNumaState, pool: PoolDemand) -> bool:
    return not pool.same_cache and (pool.type == "shared" or too_large(room.masks, pool))


def _cpus_free(room: HostNumaState, pool: PoolDemand, node: int) -> int:
    machine = room.masks
    usable = room.shared if pool.type == "shared" else room.in_whole_cores if pool.whole else room.free
    places = machine.caches[node] if pool.same_cache else (machine.nodes[node],)
    free = max(((place & usable & eligible(machine, pool)).bit_count() for place in places), default=0)
    return min(free, room.unguaranteed_on(node))


def _devices_free(room: HostNumaState, wanted: DevicesWanted, node: int) -> int:
    return sum(slot.node == node and room.devices[slot.id] >= wanted.milli for slot in of_model(room.masks, wanted))


def _cpus(pool: PoolDemand, count: int) -> str:
    words = [str(count), pool.type, pool.core_type, "CPUs", f"of {pool.mhz} MHz or more" if pool.mhz else None]
    words += ["in whole cores" if pool.whole else None, "in one cache cluster" if pool.same_cache else None]
    return f"{' '.join(filter(None, words))} that {quoted(pool.name)} needs"


def _devices(wanted: DevicesWanted) -> str:
    share = "whole" if wanted.milli == WHOLE_DEVICE else f"shares of {wanted.milli} thousandths of"
    return f"{wanted.count} {share} {quoted(wanted.model)} devices"


def _by_node(free: dict[int, int]) -> str:
    return ", ".join(f"{count} on NUMA node {node}" for node, count in list(free.items())[:_NODES_NAMED])
