"""Choosing devices. Those of one model on one node with the same share free need only be counted."""

import functools
from collections.abc import Collection, Iterator, Sequence

from shardsched.engine.numa.cpus import TieBreaks
from shardsched.engine.numa.partitions import SearchBudget, splits
from shardsched.model.decision import DeviceShare
from shardsched.model.numa.host_state import HostNumaState
from shardsched.model.numa.topology import DevicesWanted
from shardsched.model.numa.topology_masks import HostDevice, HostTopologyMasks


@functools.lru_cache(maxsize=4096)
def of_model(machine: HostTopologyMasks, wanted: DevicesWanted) -> tuple[HostDevice, ...]:
    return tuple(slot for slot in machine.devices if wanted.matches(slot.model))


def choices(
    room: HostNumaState,
    wanted: Sequence[DevicesWanted],
    nodes: Collection[int],
    taste: TieBreaks,
    effort: SearchBudget,
    chosen: tuple[DeviceShare, ...] = (),
) -> Iterator[tuple[DeviceShare, ...]]:
    """Each different way to give every entry devices of its own on those nodes, the fullest devices first."""
    if not wanted:
        yield chosen
        return
    entry, taken = wanted[0], {share.id for share in chosen}
    kept = {share.id for share in taste.now.devices} if taste.now else set()
    alike: dict[tuple[bool, int, int, str], list[HostDevice]] = {}
    for slot in of_model(room.masks, entry):
        if (free := room.devices[slot.id]) >= entry.milli and slot.node in nodes and slot.id not in taken:
            alike.setdefault((slot.id not in kept, free, slot.node, slot.model), []).append(slot)
    classes = [alike[key] for key in sorted(alike)]
    for counts in splits(entry.count, [len(slots) for slots in classes]):
        effort.spend()
        slots = (slot for slots, count in zip(classes, counts, strict=True) for slot in slots[:count])
        shares = (*chosen, *(DeviceShare(*slot, entry.milli) for slot in slots))
        yield from choices(room, wanted[1:], nodes, taste, effort, shares)
