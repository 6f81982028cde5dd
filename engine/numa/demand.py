"""What one instance needs of a machine's parts, apart from what it would merely like."""

from typing import Any, NamedTuple

import msgspec

from shardsched.model.numa.host_state import by_page_size
from shardsched.model.numa.topology import VCPU, CoreType, CpuPool, DevicesWanted, Memory, PoolType
from shardsched.model.request import Request


class PoolDemand(NamedTuple):
    """`amount` is what was asked for, and `cpus` what is being tried, which a burst raises."""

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
    """A preference, as the value that would make it a need. With no `pool`, the field is the demand's own."""

    pool: int | None
    field: str
    value: Any


class NumaDemand(msgspec.Struct, frozen=True, cache_hash=True):
    """`memory` has the kilobytes in each size of page, and `plain` is the VCPU that is in no pool.

    `choosy` says that the request states some preference, rather than having only the default one for near memory.
    """

    pools: tuple[PoolDemand, ...] = ()
    devices: tuple[DevicesWanted, ...] = ()
    memory: tuple[tuple[int, int], ...] = ()
    policy: str = "preferred"
    plain: int = 0
    wishes: tuple[SoftPreference, ...] = ()
    bursts: tuple[SoftPreference, ...] = ()
    choosy: bool = False

    def granting(self, *wishes: SoftPreference) -> "NumaDemand":
        pools, own = list(self.pools), {}
        for pool, field, value in wishes:
            if pool is None:
                own[field] = value
            else:
                pools[pool] = pools[pool]._replace(**{field: value})
        return msgspec.structs.replace(self, pools=tuple(pools), **own)


def demand_of(request: Request) -> NumaDemand | None:
    """None for a plain request."""
    if not request.needs_assignment:
        return None
    pools = request.cpu_pools
    wishes = [wish for index, pool in enumerate(pools) for wish in _wishes(index, pool)]
    bursts = [
        SoftPreference(index, "cpus", pool.burst)
        for index, pool in enumerate(pools)
        if pool.type == "exclusive" and (pool.burst or 0) > pool.cpus
    ]
    choosy, policy = bool(wishes or bursts), (request.memory or Memory()).policy
    memory = by_page_size(request) if request.memory or any(pool.type != "system" for pool in pools) else ()
    if memory and policy == "preferred":
        wishes.append(SoftPreference(None, "policy", "bound"))
        choosy = choosy or request.memory is not None
    plain = request.resources.get(VCPU, 0) - sum(pool.cpus for pool in pools)
    return NumaDemand(tuple(map(_need, pools)), request.devices, memory, policy, plain, (*wishes,), (*bursts,), choosy)


def _need(pool: CpuPool) -> PoolDemand:
    required = (strength == "required" for strength in (pool.siblings, pool.same_cache, pool.near_devices))
    whole, same_cache, near = required
    kind = pool.core_type.required, pool.min_mhz.required or 0
    return PoolDemand(pool.name, pool.type, pool.cpus, pool.cpus, pool.spread, whole, same_cache, near, *kind)


def _wishes(index: int, pool: CpuPool) -> list[SoftPreference]:
    """In the order in which they are granted."""
    preferred = {
        "near": pool.near_devices == "preferred",
        "core_type": pool.core_type.preferred,
        "mhz": pool.min_mhz.preferred,
        "whole": pool.siblings == "preferred",
        "same_cache": pool.same_cache == "preferred",
    }
    return [SoftPreference(index, field, value) for field, value in preferred.items() if value]
