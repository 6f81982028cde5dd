"""The exact CPUs, memory and devices of one instance, and their sum over a host. CPU sets are bit masks."""

from collections.abc import Collection, Sequence
from typing import Any, Final, NamedTuple, TypeVar

import msgspec

from shardsched.model.decision import DeviceShare
from shardsched.model.numa.cpu_lists import format_mask, mask_of, union
from shardsched.model.numa.topology import PoolType
from shardsched.model.providers import ProviderAllocation, ProviderAmounts

# The page size that stands for memory outside huge pages.
ORDINARY_PAGES: Final = 0
# The `cpu.shares` that container runtimes give a cgroup for each of its CPUs.
_SHARES_PER_CPU = 1024

Key = TypeVar("Key", int, str, tuple[int, int], tuple[str, str])
# Sorted (key, amount) pairs. Unlike a dict, they are hashable.
Totals = tuple[tuple[Key, int], ...]


class PoolCpus(NamedTuple):
    """The CPUs that one of an instance's CPU pools was given."""

    name: str
    type: PoolType
    amount: int  # The amount of VCPU that the pool uses.
    cpus: int  # The mask of the CPUs that the pool runs on.
    # The CPUs that a shared pool may use. The pool's `cpus` is this mask without the pinned CPUs.
    allowed_cpus: int = 0


class Assignment(msgspec.Struct, frozen=True, omit_defaults=True):
    """One instance's exact CPUs, memory and devices."""

    pools: tuple[PoolCpus, ...] = ()
    memory: tuple[tuple[tuple[int, int], int], ...] = ()  # Kilobytes, by NUMA node and page size.
    memory_nodes: int = 0  # The mask of the NUMA nodes that are local to the instance's CPUs.
    devices: tuple[DeviceShare, ...] = ()
    # The remaining fields are set only for an instance from Nova. For such an instance, the fields above are empty.
    # `guest` has the instance's NUMA and PCI needs: a `Guest`, as JSON.
    guest: str = ""
    # The amounts on root, child and sharing providers. They are in addition to the request's `resources`.
    on_root: tuple[tuple[str, int], ...] = ()
    on_children: ProviderAmounts = ()
    on_sharing: ProviderAmounts = ()
    # The instance's complete Placement allocation for the chosen host, followed by one for each alternate host. These
    # are used only in the reply to Nova, and do not count as usage.
    allocations: tuple[ProviderAllocation, ...] = ()

    @classmethod
    def of_allocation(
        cls, allocation: ProviderAllocation, child_uuids: Collection[str], claimed_classes: Collection[str]
    ) -> "Assignment":
        """Build the assignment for a provider allocation.

        `claimed_classes` are left out of `on_root`, because the request's own `resources` already count them.
        """
        amounts, root = allocation.amounts, allocation.node
        return cls(
            on_root=tuple(
                (name, amount) for (uuid, name), amount in amounts if uuid == root and name not in claimed_classes
            ),
            on_children=tuple(((uuid, name), amount) for (uuid, name), amount in amounts if uuid in child_uuids),
            on_sharing=tuple(
                ((uuid, name), amount) for (uuid, name), amount in amounts if uuid != root and uuid not in child_uuids
            ),
            allocations=(allocation,),
        )

    def without_provider_amounts(self) -> "Assignment":
        return msgspec.structs.replace(self, on_root=(), on_children=(), on_sharing=())

    @property
    def pinned(self) -> int:
        return union(pool.cpus for pool in self.pools if pool.type == "exclusive")

    def with_shared_cpus(self, shared: int) -> "Assignment":
        """Return the assignment with its shared pools updated for the host's current shared CPUs."""
        pools = (
            pool._replace(cpus=pool.allowed_cpus & shared) if pool.type == "shared" else pool for pool in self.pools
        )
        return msgspec.structs.replace(self, pools=tuple(pools))

    def minus(self, old: "Assignment") -> "Assignment":
        """Return the CPUs, memory and devices that this assignment needs in addition to those of `old`."""
        old_amounts = {pool.name: pool.amount for pool in old.pools}
        old_memory = dict(old.memory)
        old_milli = {device.id: device.milli for device in old.devices}

        def pool_growth(pool: PoolCpus) -> PoolCpus:
            extra_amount = max(0, pool.amount - old_amounts.get(pool.name, 0))
            return pool._replace(amount=extra_amount, cpus=pool.cpus & ~old.pinned)

        return Assignment(
            tuple(map(pool_growth, self.pools)),
            tuple((key, extra) for key, amount in self.memory if (extra := amount - old_memory.get(key, 0)) > 0),
            devices=tuple(device for device in self.devices if device.milli > old_milli.get(device.id, 0)),
        )

    def public_fields(self) -> dict[str, Any]:
        """Return the assignment as the fields of the API's result classes, `Placement` and `Allocation`."""
        cpus = {pool.name: pool.cpus.bit_count() if pool.type == "exclusive" else pool.amount for pool in self.pools}
        return {
            "cpusets": {pool.name: format_mask(pool.cpus) for pool in self.pools},
            "cpu_shares": {name: _SHARES_PER_CPU * count for name, count in cpus.items()},
            "memory_nodes": format_mask(self.memory_nodes | mask_of(node for (node, _), _ in self.memory)),
            "huge_pages": {str(node): kilobytes // size for (node, size), kilobytes in self.memory if size},
            "devices": self.devices,
        }


def public_fields(assignment: Assignment | None) -> dict[str, Any]:
    return assignment.public_fields() if assignment else {}


class NumaUsage(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """The sum of the assignments on one host. The result does not depend on the order in which they were added."""

    # Each layer is a mask. Layer 0 has the CPUs pinned by at least one claim, layer 1 has those pinned by at least two
    # claims, and so on. Removing a claim therefore never frees a CPU that another claim also pins.
    pinned_layers: tuple[int, ...] = msgspec.field(default=(), name="layers")
    pool_vcpus: int = msgspec.field(default=0, name="pooled")  # The VCPU of all pools, including system pools.
    system_vcpus: int = msgspec.field(default=0, name="system")
    # (mask, count) pairs: shared pools are guaranteed `count` of the CPUs in `mask`.
    shared_demands: tuple[tuple[int, int], ...] = msgspec.field(default=(), name="shared")
    memory: tuple[tuple[tuple[int, int], int], ...] = ()  # Kilobytes, by NUMA node and page size.
    devices: tuple[tuple[str, int], ...] = ()  # The thousandths of each device that are in use, by device id.
    guests: tuple[tuple[str, int], ...] = ()  # The number of instances, by `Assignment.guest`.

    @property
    def pinned(self) -> int:
        return self.pinned_layers[0] if self.pinned_layers else 0

    def plus(self, assignment: Assignment, count: int = 1) -> "NumaUsage":
        """Return the sum with an assignment added. A negative count subtracts it."""
        pools, layers = assignment.pools, self.pinned_layers
        for _ in range(abs(count)):
            layers = _add_pins(layers, assignment.pinned) if count > 0 else _remove_pins(layers, assignment.pinned)
        shared_demands = [(pool.allowed_cpus, pool.amount) for pool in pools if pool.type == "shared"]
        return NumaUsage(
            layers,
            self.pool_vcpus + count * sum(pool.amount for pool in pools),
            self.system_vcpus + count * sum(pool.amount for pool in pools if pool.type == "system"),
            summed(self.shared_demands, shared_demands, count),
            summed(self.memory, assignment.memory, count),
            summed(self.devices, [(device.id, device.milli) for device in assignment.devices], count),
            summed(self.guests, [(assignment.guest, 1)] if assignment.guest else (), count),
        )


NO_NUMA_USAGE: Final = NumaUsage()


def _add_pins(layers: tuple[int, ...], cpus: int) -> tuple[int, ...]:
    stack = []
    for layer in (*layers, 0):
        stack.append(layer | cpus)
        cpus &= layer
    return tuple(filter(None, stack))


def _remove_pins(layers: tuple[int, ...], cpus: int) -> tuple[int, ...]:
    stack = []
    for layer in reversed(layers):
        stack.append(layer & ~cpus)
        cpus &= ~layer
    return tuple(filter(None, reversed(stack)))


def summed(totals: Totals[Key], amounts: Sequence[tuple[Key, int]], count: int) -> Totals[Key]:
    """Return `totals` with each of `amounts` added `count` times. A total of zero is left out."""
    if not amounts:
        return totals
    sums = dict(totals)
    for key, amount in amounts:
        sums[key] = sums.get(key, 0) + amount * count
    return tuple(sorted(pair for pair in sums.items() if pair[1]))
