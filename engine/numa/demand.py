"""Splits a request's CPU pools, devices and memory into hard requirements and soft preferences."""

from typing import Any, NamedTuple

import msgspec

from shardsched.engine.numa.host_state import by_page_size
from shardsched.model.numa.topology import VCPU, CoreType, CpuPool, DevicesWanted, Memory, PoolType
from shardsched.model.request import Request


class PoolDemand(NamedTuple):
    """One CPU pool's requirements. `cpus` is the number to look for. A burst raises it above the requested `amount`."""

    name: str
    type: PoolType
    amount: int
    cpus: int
    spread: int = 1
    whole: bool = False
    same_cache: bool = False
    near: bool = False
    core_type: CoreType | None = None
    mhz: int = 0


class SoftPreference(NamedTuple):
    """A preference. Setting `field` to `value` on the pool (or on NumaDemand, if `pool` is None) makes it required."""

    pool: int | None
    field: str
    value: Any


class NumaDemand(msgspec.Struct, frozen=True, cache_hash=True):
    """What one instance needs from a host's NUMA topology.

    `memory` has the kilobytes for each page size, and `plain` is the VCPU that belongs to no pool. `has_preferences` is
    false if the only preference is the default one for local memory.
    """

    pools: tuple[PoolDemand, ...] = ()
    devices: tuple[DevicesWanted, ...] = ()
    memory: tuple[tuple[int, int], ...] = ()
    policy: str = "preferred"
    plain: int = 0
    preferences: tuple[SoftPreference, ...] = ()
    bursts: tuple[SoftPreference, ...] = ()
    has_preferences: bool = False

    def with_required(self, *preferences: SoftPreference) -> "NumaDemand":
        pools, own = list(self.pools), {}
        for pool, field, value in preferences:
            if pool is None:
                own[field] = value
            else:
                pools[pool] = pools[pool]._replace(**{field: value})
        return msgspec.structs.replace(self, pools=tuple(pools), **own)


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
    has_preferences, policy = bool(preferences or bursts), (request.memory or Memory()).policy
    memory = by_page_size(request) if request.memory or any(pool.type != "system" for pool in pools) else ()
    if memory and policy == "preferred":
        preferences.append(SoftPreference(None, "policy", "bound"))
        has_preferences = has_preferences or request.memory is not None
    plain = request.resources.get(VCPU, 0) - sum(pool.cpus for pool in pools)
    demands = tuple(map(_pool_demand, pools))
    return NumaDemand(demands, request.devices, memory, policy, plain, tuple(preferences), bursts, has_preferences)


def _pool_demand(pool: CpuPool) -> PoolDemand:
    whole, same_cache, near = (each == "required" for each in (pool.siblings, pool.same_cache, pool.near_devices))
    kind = pool.core_type.required, pool.min_mhz.required or 0
    return PoolDemand(pool.name, pool.type, pool.cpus, pool.cpus, pool.spread, whole, same_cache, near, *kind)


def _pool_preferences(index: int, pool: CpuPool) -> list[SoftPreference]:
    """Return the pool's preferences, the most important first."""
    preferred = {
        "near": pool.near_devices == "preferred",
        "core_type": pool.core_type.preferred,
        "mhz": pool.min_mhz.preferred,
        "whole": pool.siblings == "preferred",
        "same_cache": pool.same_cache == "preferred",
    }
    return [SoftPreference(index, field, value) for field, value in preferred.items() if value]
