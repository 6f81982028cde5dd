"""Applies a new size to an instance's CPU pools, huge pages and devices."""

from collections.abc import Mapping

from msgspec.structs import replace

from shardsched.model.errors import InvalidInput, quoted, suggestion
from shardsched.model.numa.topology import MEMORY, VCPU, CpuPool, HugePages
from shardsched.model.requests.request import Request

_POOL, _DEVICE = "pool:", "device:"


def with_new_size(request: Request, old_size: Mapping[str, int], amounts: Mapping[str, int]) -> Request:
    """Return the resized request. Raises InvalidInput for an unknown pool or device.

    `old_size` is the request's resources without the overhead of its runtime class.
    `amounts` has the new amounts. Its keys are resource classes, `pool:NAME` or `device:MODEL`.
    If the change in VCPU differs from the total change in the pools' CPUs, the first pool is resized by the difference.
    """
    pool_and_device_names = [_POOL + pool.name for pool in request.cpu_pools] + [
        _DEVICE + each.model for each in request.devices
    ]
    for name in amounts:
        if name.startswith((_POOL, _DEVICE)) and name not in pool_and_device_names and name not in old_size:
            raise InvalidInput(
                f"the instance has no {quoted(name)}{suggestion(name, pool_and_device_names)}", ("resources", name)
            )
    class_amounts = {name: amount for name, amount in amounts.items() if name not in pool_and_device_names}
    pools = [_resize_pool(pool, amounts.get(_POOL + pool.name, pool.cpus)) for pool in request.cpu_pools]
    if pools:
        expected_vcpus = (
            old_size[VCPU] + sum(pool.cpus for pool in pools) - sum(pool.cpus for pool in request.cpu_pools)
        )
        if unaccounted_cpus := class_amounts.setdefault(VCPU, expected_vcpus) - expected_vcpus:
            cpus = pools[0].cpus + unaccounted_cpus
            if cpus < 1:
                raise InvalidInput(f"this size leaves no CPU for the pool {quoted(pools[0].name)}", ("resources", VCPU))
            pools[0] = _resize_pool(pools[0], cpus)
    devices = (replace(each, count=amounts.get(_DEVICE + each.model, each.count), ids=()) for each in request.devices)
    memory = request.memory
    if memory and (pages := memory.huge_pages) and pages.kilobytes == old_size[MEMORY] * 1024:
        # All of the old memory was in huge pages. Leaving out the count puts all of the new memory in them too.
        memory = replace(memory, huge_pages=HugePages(pages.size_kb))
    return replace(
        request,
        resources={
            name: amount
            for name, amount in {**old_size, **class_amounts}.items()
            if amount or name not in class_amounts
        },
        cpu_pools=tuple(pool for pool in pools if pool.cpus),
        memory=memory,
        devices=tuple(each for each in devices if each.count),
    )


def pool_and_device_sizes(request: Request) -> dict[str, int]:
    pools = {_POOL + pool.name: pool.cpus for pool in request.cpu_pools}
    return pools | {_DEVICE + each.model: each.count for each in request.devices}


def _resize_pool(pool: CpuPool, cpus: int) -> CpuPool:
    return replace(pool, cpus=cpus, burst=pool.burst and max(pool.burst, cpus), cpuset=None)
