"""The exact CPUs, memory and devices of one instance, and their sum over a node. Sets of CPUs are masks."""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple, TypeVar

import msgspec

from shardsched.model.decision import DeviceShare
from shardsched.model.numa.cpu_lists import mask_of, to_list, union
from shardsched.model.numa.topology import PoolType

ORDINARY_PAGES: Final = 0
# What Linux gives a control group by default, and what container runtimes give for each CPU.
_SHARES_PER_CPU = 1024

Key = TypeVar("Key", int, str, tuple[int, int])


class PoolCpus(NamedTuple):
    """A pool's CPUs. `amount` is what counts as VCPU. A shared pool runs on whatever is shared of `within`."""

    name: str
    type: PoolType
    amount: int
    cpus: int
    within: int = 0


class Assignment(msgspec.Struct, frozen=True, omit_defaults=True):
    """`memory` has the kilobytes taken of each NUMA node and size of page.

    Where the host chooses the parts, there is only the `guest` that it has yet to find them for, as text.
    """

    pools: tuple[PoolCpus, ...] = ()
    memory: tuple[tuple[tuple[int, int], int], ...] = ()
    memory_nodes: int = 0
    devices: tuple[DeviceShare, ...] = ()
    guest: str = ""

    @property
    def pinned(self) -> int:
        return union(pool.cpus for pool in self.pools if pool.type == "exclusive")

    def sharing(self, shared: int) -> "Assignment":
        """The same, now that these are the host's shared CPUs."""
        pools = (pool._replace(cpus=pool.within & shared) if pool.type == "shared" else pool for pool in self.pools)
        return msgspec.structs.replace(self, pools=tuple(pools))

    def beyond(self, old: "Assignment") -> "Assignment":
        """What it takes that the old one does not, so that the two together count as the larger of each thing."""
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
        """As a placement and an allocation show it."""
        return {
            "cpusets": {pool.name: to_list(pool.cpus) for pool in self.pools},
            "cpu_shares": {
                pool.name: _SHARES_PER_CPU * (pool.cpus.bit_count() if pool.type == "exclusive" else pool.amount)
                for pool in self.pools
            },
            "memory_nodes": to_list(self.memory_nodes | mask_of(node for (node, _), _ in self.memory)),
            "huge_pages": {str(node): kilobytes // size for (node, size), kilobytes in self.memory if size},
            "devices": self.devices,
        }


def public_fields(assignment: Assignment | None) -> dict[str, Any]:
    return assignment.public_fields() if assignment else {}


class NumaUsage(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """The sum of a node's assignments. Equal sums are equal values.

    `layers[n]` are the CPUs that more than n claims pin, so giving one claim back never frees another's CPUs.
    `pooled` is the VCPU that pools account for, `system` among it. `shared` has the CPUs guaranteed within each mask.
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
        """A negative count takes it back."""
        pools, layers = assignment.pools, self.layers
        for _ in range(abs(count)):
            layers = _stacked(layers, assignment.pinned) if count > 0 else _unstacked(layers, assignment.pinned)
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


def _stacked(layers: tuple[int, ...], cpus: int) -> tuple[int, ...]:
    stack = []
    for layer in (*layers, 0):
        stack.append(layer | cpus)
        cpus &= layer
    return tuple(filter(None, stack))


def _unstacked(layers: tuple[int, ...], cpus: int) -> tuple[int, ...]:
    stack = []
    for layer in reversed(layers):
        stack.append(layer & ~cpus)
        cpus &= ~layer
    return tuple(filter(None, reversed(stack)))


def _summed(
    totals: tuple[tuple[Key, int], ...], amounts: Sequence[tuple[Key, int]], count: int
) -> tuple[tuple[Key, int], ...]:
    if not amounts:
        return totals
    sums = dict(totals)
    for key, amount in amounts:
        sums[key] = sums.get(key, 0) + amount * count
    return tuple(sorted(pair for pair in sums.items() if pair[1]))
