"""The exact CPUs, memory and devices of one instance, and their sum over a node. CPU sets are bit masks."""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple, TypeVar

import msgspec

from shardsched.model.decision import DeviceShare
from shardsched.model.numa.cpu_lists import mask_of, to_list, union
from shardsched.model.numa.topology import PoolType

ORDINARY_PAGES: Final = 0
# This is Linux's default weight for a control group, and container runtimes give it for each CPU.
_SHARES_PER_CPU = 1024

Key = TypeVar("Key", int, str, tuple[int, int])
Totals = tuple[tuple[Key, int], ...]


class PoolCpus(NamedTuple):
    """The CPUs of one pool. `amount` counts as VCPU. A shared pool runs on the unpinned CPUs in `within`."""

    name: str
    type: PoolType
    amount: int
    cpus: int
    within: int = 0


class Assignment(msgspec.Struct, frozen=True, omit_defaults=True):
    """One instance's exact CPUs, memory and devices. `memory` has its kilobytes by NUMA node and page size.

    For a Nova guest, nova-compute chooses the CPUs and devices, so only `guest` is set. It holds the Guest as JSON.
    """

    pools: tuple[PoolCpus, ...] = ()
    memory: tuple[tuple[tuple[int, int], int], ...] = ()
    memory_nodes: int = 0
    devices: tuple[DeviceShare, ...] = ()
    guest: str = ""

    @property
    def pinned(self) -> int:
        return union(pool.cpus for pool in self.pools if pool.type == "exclusive")

    def with_shared_cpus(self, shared: int) -> "Assignment":
        """Return the assignment with its shared pools updated for the host's current shared CPUs."""
        pools = (pool._replace(cpus=pool.within & shared) if pool.type == "shared" else pool for pool in self.pools)
        return msgspec.structs.replace(self, pools=tuple(pools))

    def minus(self, old: "Assignment") -> "Assignment":
        """Return the CPUs, memory and devices that this assignment needs in addition to those of `old`."""
        before, memory = {pool.name: pool for pool in old.pools}, dict(old.memory)
        milli = {device.id: device.milli for device in old.devices}

        def more(pool: PoolCpus) -> PoolCpus:
            had = was.amount if (was := before.get(pool.name)) else 0
            return pool._replace(amount=max(0, pool.amount - had), cpus=pool.cpus & ~old.pinned)

        return Assignment(
            tuple(map(more, self.pools)),
            tuple((key, extra) for key, amount in self.memory if (extra := amount - memory.get(key, 0)) > 0),
            devices=tuple(device for device in self.devices if device.milli > milli.get(device.id, 0)),
        )

    def public_fields(self) -> dict[str, Any]:
        """Return the fields that a Placement and an Allocation show."""
        cpus = {pool.name: pool.cpus.bit_count() if pool.type == "exclusive" else pool.amount for pool in self.pools}
        return {
            "cpusets": {pool.name: to_list(pool.cpus) for pool in self.pools},
            "cpu_shares": {name: _SHARES_PER_CPU * count for name, count in cpus.items()},
            "memory_nodes": to_list(self.memory_nodes | mask_of(node for (node, _), _ in self.memory)),
            "huge_pages": {str(node): kilobytes // size for (node, size), kilobytes in self.memory if size},
            "devices": self.devices,
        }


def public_fields(assignment: Assignment | None) -> dict[str, Any]:
    return assignment.public_fields() if assignment else {}


class NumaUsage(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """The sum of a node's assignments. Equal sums compare equal.

    `layers[n]` has the CPUs that more than n claims pin, so removing one claim never frees another's CPUs. `pooled` is
    the VCPU of all pools, including `system`. `shared` has the number of CPUs guaranteed within each mask.
    """

    layers: tuple[int, ...] = ()
    pooled: int = 0
    system: int = 0
    shared: tuple[tuple[int, int], ...] = ()
    memory: tuple[tuple[tuple[int, int], int], ...] = ()
    devices: tuple[tuple[str, int], ...] = ()
    guests: tuple[tuple[str, int], ...] = ()

    @property
    def pinned(self) -> int:
        return self.layers[0] if self.layers else 0

    def plus(self, assignment: Assignment, count: int = 1) -> "NumaUsage":
        """Return the sum with an assignment added. A negative count subtracts it."""
        pools, layers = assignment.pools, self.layers
        for _ in range(abs(count)):
            layers = _add_layer(layers, assignment.pinned) if count > 0 else _remove_layer(layers, assignment.pinned)
        return NumaUsage(
            layers,
            self.pooled + count * sum(pool.amount for pool in pools),
            self.system + count * sum(pool.amount for pool in pools if pool.type == "system"),
            _summed(self.shared, [(pool.within, pool.amount) for pool in pools if pool.type == "shared"], count),
            _summed(self.memory, assignment.memory, count),
            _summed(self.devices, [(device.id, device.milli) for device in assignment.devices], count),
            _summed(self.guests, [(assignment.guest, 1)] if assignment.guest else (), count),
        )


NO_NUMA_USAGE: Final = NumaUsage()


def _add_layer(layers: tuple[int, ...], cpus: int) -> tuple[int, ...]:
    stack = []
    for layer in (*layers, 0):
        stack.append(layer | cpus)
        cpus &= layer
    return tuple(filter(None, stack))


def _remove_layer(layers: tuple[int, ...], cpus: int) -> tuple[int, ...]:
    stack = []
    for layer in reversed(layers):
        stack.append(layer & ~cpus)
        cpus &= ~layer
    return tuple(filter(None, reversed(stack)))


def _summed(totals: Totals[Key], amounts: Sequence[tuple[Key, int]], count: int) -> Totals[Key]:
    if not amounts:
        return totals
    sums = dict(totals)
    for key, amount in amounts:
        sums[key] = sums.get(key, 0) + amount * count
    return tuple(sorted(pair for pair in sums.items() if pair[1]))
