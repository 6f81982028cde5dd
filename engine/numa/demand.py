"""Splits a request's CPU pools, devices and memory into hard requirements and soft preferences."""

from typing import Any, NamedTuple

import msgspec

from shardsched.engine.numa.host_state import memory_by_page_size
from shardsched.model.numa.topology import VCPU, CoreType, CpuPool, DevicesWanted, Memory, PoolType
from shardsched.model.requests.request import Request


class PoolDemand(NamedTuple):
    name: str
    type: PoolType
    amount: int  # The requested number of CPUs.
    cpus: int  # The number of CPUs to look for. A burst (optional extra CPUs) makes this larger than `amount`.
    spread: int = 1  # The number of NUMA nodes to spread over.
    whole_cores: bool = False  # True if the pool needs whole cores.
    same_cache: bool = False
    near_devices: bool = False  # True if the pool must be on the NUMA nodes of the instance's devices.
    core_type: CoreType | None = None
    min_mhz: int = 0


class SoftPreference(NamedTuple):
    """A preference, as the `field` and `value` to set in order to turn the preference into a requirement."""

    pool_index: int | None  # The index of the pool that has the field, or None for a field of NumaDemand.
    field: str
    value: Any


class NumaDemand(msgspec.Struct, frozen=True, cache_hash=True):
    """What one instance needs from a host's NUMA topology."""

    pools: tuple[PoolDemand, ...] = ()
    devices: tuple[DevicesWanted, ...] = ()
    memory: tuple[tuple[int, int], ...] = ()  # The kilobytes for each page size.
    policy: str = "preferred"
    non_pool_vcpus: int = 0  # The VCPU that belongs to no pool.
    preferences: tuple[SoftPreference, ...] = ()
    bursts: tuple[SoftPreference, ...] = ()
    has_preferences: bool = False  # The default preference for local memory does not count.

    def with_required(self, *preferences: SoftPreference) -> "NumaDemand":
        pools = list(self.pools)
        demand_fields = {}
        for pool, field, value in preferences:
            if pool is None:
                demand_fields[field] = value
            else:
                pools[pool] = pools[pool]._replace(**{field: value})
        return msgspec.structs.replace(self, pools=tuple(pools), **demand_fields)


def demand_of(request: Request) -> NumaDemand | None:
    """Return the request's demand, or None if the request needs no assignment of CPUs, memory or devices."""
    if not request.needs_assignment:
        return None
    pools = request.cpu_pools
    preferences = [preference for index, pool in enumerate(pools) for preference in _pool_preferences(index, pool)]
    bursts = tuple(
        SoftPreference(index, "cpus", pool.burst)
        for index, pool in enumerate(pools)
        if pool.type == "exclusive" and (pool.burst or 0) > pool.cpus
    )
    has_preferences = bool(preferences or bursts)
    policy = (request.memory or Memory()).policy
    memory = memory_by_page_size(request) if request.memory or any(pool.type != "system" for pool in pools) else ()
    if memory and policy == "preferred":
        preferences.append(SoftPreference(None, "policy", "bound"))
        has_preferences = has_preferences or request.memory is not None
    non_pool = request.resources.get(VCPU, 0) - sum(pool.cpus for pool in pools)
    demands = tuple(map(_pool_demand, pools))
    return NumaDemand(demands, request.devices, memory, policy, non_pool, tuple(preferences), bursts, has_preferences)


def _pool_demand(pool: CpuPool) -> PoolDemand:
    whole, same_cache, near = (level == "required" for level in (pool.siblings, pool.same_cache, pool.near_devices))
    kind = pool.core_type.required, pool.min_mhz.required or 0
    return PoolDemand(pool.name, pool.type, pool.cpus, pool.cpus, pool.spread, whole, same_cache, near, *kind)


def _pool_preferences(index: int, pool: CpuPool) -> list[SoftPreference]:
    """Return the pool's preferences, the most important first."""
    preferred = {
        "near_devices": pool.near_devices == "preferred",
        "core_type": pool.core_type.preferred,
        "min_mhz": pool.min_mhz.preferred,
        "whole_cores": pool.siblings == "preferred",
        "same_cache": pool.same_cache == "preferred",
    }
    return [SoftPreference(index, field, value) for field, value in preferred.items() if value]
