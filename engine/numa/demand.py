"""Splits a request's CPU pools, devices and memory into hard requirements and soft preferences."""

from typing import Any, NamedTuple

import msgspec

from shardsched.engine.numa.host_state import memory_by_page_size
from shardsched.model.numa.topology import VCPU, CoreType, CpuPool, DevicesWanted, Memory, PoolType
from shardsched.model.requests.request import Request


class PoolDemand(NamedTuple):
    """The hard requirements of one of a request's CPU pools."""

    name: str
    type: PoolType
    amount: int  # The requested number of CPUs.
    cpus: int  # The number of CPUs to look for. It exceeds `amount` if it includes a burst (optional extra CPUs).
    spread: int = 1  # The number of NUMA nodes to spread over.
    needs_whole_cores: bool = False
    same_cache: bool = False
    near_devices: bool = False  # True if the pool must be on the NUMA nodes of the instance's devices.
    core_type: CoreType | None = None
    min_mhz: int = 0


class SoftPreference(NamedTuple):
    """A preference. Setting `field` to `value` in the demand turns the preference into a requirement."""

    pool_index: int | None  # The index of the pool that has the field, or None for a field of NumaDemand.
    field: str
    value: Any


class NumaDemand(msgspec.Struct, frozen=True, cache_hash=True):
    """What one instance needs from a host's NUMA topology."""

    pools: tuple[PoolDemand, ...] = ()
    devices: tuple[DevicesWanted, ...] = ()
    memory: tuple[tuple[int, int], ...] = ()  # The kilobytes for each page size.
    policy: str = "preferred"  # The memory policy: bound, preferred or interleaved.
    non_pool_vcpus: int = 0  # How much of the requested VCPU belongs to no pool.
    preferences: tuple[SoftPreference, ...] = ()
    # For each exclusive pool that has a burst, a preference that raises the pool's `cpus` to its burst limit.
    bursts: tuple[SoftPreference, ...] = ()
    # True if the request itself states a preference. The default preference for local memory does not count.
    has_preferences: bool = False

    def with_required(self, *preferences: SoftPreference) -> "NumaDemand":
        """Return the demand with these preferences turned into requirements."""
        pools = list(self.pools)
        demand_fields = {}
        for pool_index, field, value in preferences:
            if pool_index is None:
                demand_fields[field] = value
            else:
                pools[pool_index] = pools[pool_index]._replace(**{field: value})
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
        # The policy "preferred" means that binding the memory to the instance's NUMA nodes is a preference.
        preferences.append(SoftPreference(None, "policy", "bound"))
        has_preferences = has_preferences or request.memory is not None
    non_pool_vcpus = request.resources.get(VCPU, 0) - sum(pool.cpus for pool in pools)
    pool_demands = tuple(map(_pool_demand, pools))
    return NumaDemand(
        pool_demands, request.devices, memory, policy, non_pool_vcpus, tuple(preferences), bursts, has_preferences
    )


def _pool_demand(pool: CpuPool) -> PoolDemand:
    return PoolDemand(
        pool.name,
        pool.type,
        amount=pool.cpus,
        cpus=pool.cpus,
        spread=pool.spread,
        needs_whole_cores=pool.siblings == "required",
        same_cache=pool.same_cache == "required",
        near_devices=pool.near_devices == "required",
        core_type=pool.core_type.required,
        min_mhz=pool.min_mhz.required or 0,
    )


def _pool_preferences(index: int, pool: CpuPool) -> list[SoftPreference]:
    """Return the pool's preferences, the most important first."""
    preferred = {
        "near_devices": pool.near_devices == "preferred",
        "core_type": pool.core_type.preferred,
        "min_mhz": pool.min_mhz.preferred,
        "needs_whole_cores": pool.siblings == "preferred",
        "same_cache": pool.same_cache == "preferred",
    }
    return [SoftPreference(index, field, value) for field, value in preferred.items() if value]
