"""The requests that usually come, learnt from those seen so far, and how much of a host they could use."""

from collections.abc import Mapping, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardsched.engine.numa.demand import NumaDemand, PoolDemand, demand_of
from shardsched.engine.numa.search import too_large
from shardsched.engine.table.columns import LruCache, Mask, Vector
from shardsched.model.numa.cpu_lists import union
from shardsched.model.numa.host_state import HostNumaState
from shardsched.model.numa.topology import VCPU, DevicesWanted
from shardsched.model.numa.topology_masks import HostTopologyMasks
from shardsched.model.request import Request

_KINDS_WEIGHED = 128
_KINDS_COUNTED = 1024
# A new outlook makes every host's score stale, so it is drawn ever more seldom, up to this many requests apart.
_LONGEST_PERIOD = 4096
_FADING = 0.75
# Parts that one kind would run out of other resources before filling are lost only in part, as other kinds come too.
_STRANDING = 0.3
_MANY = 1e9
_ONE = 1 - 1e-12
_ROOMS_KEPT = 16_384
_MACHINES_KEPT = 1024


class RequestType(msgspec.Struct, frozen=True, cache_hash=True):
    """All of a request that bears on whether it fits."""

    resources: tuple[tuple[str, int], ...]
    demand: NumaDemand | None


def kind_of(request: Request) -> RequestType:
    return RequestType(tuple(sorted(request.resources.items())), demand_of(request))


class RequestMix:
    def __init__(self) -> None:
        self._counts: dict[RequestType, float] = {}
        self._seen = self._due = 0
        self._drawn_from: list[tuple[RequestType, float]] = []
        self._outlook: Outlook | None = None

    def record(self, kind: RequestType) -> None:
        self._counts[kind] = self._counts.get(kind, 0.0) + 1
        self._seen += 1
        if self._seen >= self._due:
            commonest = sorted(self._counts.items(), key=lambda counted: -counted[1])[:_KINDS_COUNTED]
            self._drawn_from, self._outlook = commonest[:_KINDS_WEIGHED], None
            self._due = self._seen + min(self._seen, _LONGEST_PERIOD)
            fading = _FADING if self._seen >= _LONGEST_PERIOD else 1.0
            self._counts = {kind: count * fading for kind, count in commonest}

    @property
    def outlook(self) -> "Outlook":
        if self._outlook is None:
            self._outlook = Outlook(self._drawn_from)
        return self._outlook


class Outlook:
    """The mix at one moment, as arrays with an element for each kind.

    A kind that pins CPUs or takes devices can use only those that are free in pieces of its size. If no kind does,
    each can use a host's free VCPU. In both cases it can use nothing of a host that lacks one of its resources,
    and less of one that would run out of them first.
    """

    def __init__(self, counts: Sequence[tuple[RequestType, float]]) -> None:
        kinds = [kind for kind, _ in counts]
        self._share = np.array([count for _, count in counts]) / (sum(count for _, count in counts) or 1)
        self._classes = sorted({name for kind in kinds for name, _ in kind.resources})
        needs = self.amounts([dict(kind.resources) for kind in kinds]).T[:, None, :]
        self._per_unit, self._unneeded = (needs > 0) / np.maximum(needs, 1), (needs == 0) * _MANY
        demands = [kind.demand or NumaDemand() for kind in kinds]
        self._pools = [max(_exclusive(each), key=lambda pool: pool.cpus, default=None) for each in demands]
        self._devices = [max(each.devices, key=lambda it: it.count * it.milli, default=None) for each in demands]
        self._pages = [each.memory[0] if each.memory and each.policy != "preferred" else None for each in demands]
        self._count = np.array([wanted.count if wanted else 0 for wanted in self._devices])
        self._milli = np.array([wanted.milli if wanted else 0 for wanted in self._devices])
        # CPUs and devices are added up in units of what the average request takes of them.
        self._mean_cpus = float(self._share @ [pool.cpus if pool else 0 for pool in self._pools])
        self._mean_milli = float(self._share @ (self._count * self._milli))
        if self._mean_cpus or self._mean_milli:
            cpus = np.array([pool.cpus if pool else 0 for pool in self._pools])
            self._size = cpus / (self._mean_cpus or 1) + self._count * self._milli / (self._mean_milli or 1)
        else:
            self._size = np.array([dict(kind.resources).get(VCPU, _MANY) for kind in kinds], np.float64)
        self._usable: LruCache[Vector] = LruCache(_ROOMS_KEPT)
        self._of_machine: LruCache[_OfMachine] = LruCache(_MACHINES_KEPT)

    def amounts(self, each: Sequence[Mapping[str, float]]) -> NDArray[np.float64]:
        """A row for each map, with a column for each resource class that the mix uses."""
        listed = [[amounts.get(name, 0) for name in self._classes] for amounts in each]
        return np.array(listed, np.float64).reshape(len(each), len(self._classes))

    def worth(self, rooms: Sequence[HostNumaState | None], free: NDArray[np.float64]) -> Vector:
        """How much of each host the next request can be expected to be able to use.

        `free` is from `amounts`, with a row for each room or one for all.
        """
        # How many of each kind the host's resources would allow.
        copies = (np.maximum(free, 0).T[:, :, None] * self._per_unit + self._unneeded).min(axis=0, initial=_MANY)
        usable: NDArray[np.float64]
        if self._mean_cpus or self._mean_milli or not self._classes:
            usable = np.array([self._usable_of(room) for room in rooms])
        else:
            main = self._classes.index(VCPU) if VCPU in self._classes else 0
            usable = np.broadcast_to(free[:, [main]], (len(rooms), len(self._share)))
        stranded = np.maximum(usable - copies * self._size, 0)
        worth: Vector = ((usable - _STRANDING * stranded) * (copies >= _ONE)) @ self._share
        return worth

    def prized(self, machine: HostTopologyMasks) -> int:
        """The CPUs of a type or a frequency that some kind insists on."""
        return self._machine(machine).prized

    def _machine(self, machine: HostTopologyMasks) -> "_OfMachine":
        return self._of_machine.get(machine, lambda: _OfMachine(machine, self._pools, self._devices))

    def _usable_of(self, room: HostNumaState | None) -> Vector:
        if room is None:
            return np.zeros(len(self._share))

        def usable() -> Vector:
            total = np.zeros(len(self._share))
            if self._mean_cpus:
                total += self._usable_cpus(room) / self._mean_cpus
            if self._mean_milli:
                total += self._usable_milli(room) / self._mean_milli
            return total

        return self._usable.get(room.equivalence_key, usable)

    def _usable_milli(self, room: HostNumaState) -> Vector:
        free = np.array([room.devices[slot.id] for slot in room.masks.devices], np.float64)
        fitting = self._machine(room.masks).matching & (free >= self._milli[:, None])
        in_pieces = free - free % np.maximum(self._milli, 1)[:, None]
        usable: Vector = (fitting * in_pieces).sum(axis=1) * (fitting.sum(axis=1) >= self._count)
        return usable

    def _usable_cpus(self, room: HostNumaState) -> Vector:
        known = self._machine(room.masks)
        nodes = room.masks.nodes
        threads = [room.pinnable_on(node, room.free) for node in nodes]
        in_cores = [room.pinnable_on(node, room.in_whole_cores) for node in nodes]
        usable = np.zeros(len(self._share))
        for index, pool in enumerate(self._pools):
            if pool is None:
                continue
            free = in_cores if pool.whole else threads
            if known.spanning[index]:
                copies = sum(free) // pool.cpus
            else:
                each = [cpus * pool.spread // pool.cpus for cpus in free]
                if pages := self._pages[index]:
                    size, kilobytes = pages
                    held = (room.memory.get((node, size), 0) * pool.spread // kilobytes for node in nodes)
                    each = list(map(min, each, held))
                # Each copy of a pool that spreads needs a piece on several different nodes.
                copies = sum(each) if pool.spread == 1 else min(sum(each) // pool.spread, sum(each) - max(each))
            usable[index] = min(copies, room.spare_cpus // pool.cpus) * pool.cpus
        return usable


class _OfMachine:
    """What an outlook needs to know of one kind of machine."""

    def __init__(
        self, machine: HostTopologyMasks, pools: Sequence[PoolDemand | None], devices: Sequence[DevicesWanted | None]
    ) -> None:
        self.spanning = [bool(pool and too_large(machine, pool)) for pool in pools]
        matches = [[bool(wanted and wanted.matches(slot.model)) for slot in machine.devices] for wanted in devices]
        self.matching: Mask = np.array(matches, bool).reshape(len(devices), len(machine.devices))
        self.prized = union(machine.matching_cpus(p.core_type, p.mhz) for p in pools if p and (p.core_type or p.mhz))


def _exclusive(demand: NumaDemand) -> list[PoolDemand]:
    return [pool for pool in demand.pools if pool.type == "exclusive"]
