"""Chooses devices. Devices with the same model, NUMA node and free share are treated as interchangeable."""

import functools
from collections.abc import Collection, Iterator, Sequence

from shardsched.engine.numa.cpus import TieBreaks
from shardsched.engine.numa.host_state import HostNumaState
from shardsched.engine.numa.partitions import SearchBudget, splits
from shardsched.model.decision import DeviceShare
from shardsched.model.numa.topology import DevicesWanted
from shardsched.model.numa.topology_masks import HostDevice, HostTopologyMasks


@functools.lru_cache(maxsize=4096)
def matching_devices(topology: HostTopologyMasks, wanted: DevicesWanted) -> tuple[HostDevice, ...]:
    return tuple(device for device in topology.devices if wanted.matches(device.model))


def choices(
    state: HostNumaState,
    requests: Sequence[DevicesWanted],
    nodes: Collection[int],
    ties: TieBreaks,
    budget: SearchBudget,
    earlier_shares: tuple[DeviceShare, ...] = (),
) -> Iterator[tuple[DeviceShare, ...]]:
    """Yield each distinct way to give the device `requests` separate devices on `nodes`, fullest devices first."""
    if not requests:
        yield earlier_shares
        return
    entry = requests[0]
    taken_ids = {share.id for share in earlier_shares}
    current_ids = {share.id for share in ties.current_assignment.devices} if ties.current_assignment else set()
    equivalent: dict[tuple[bool, int, int, str], list[HostDevice]] = {}
    for device in matching_devices(state.masks, entry):
        free = state.free_devices[device.id]
        if free >= entry.milli and device.node in nodes and device.id not in taken_ids:
            equivalent.setdefault((device.id not in current_ids, free, device.node, device.model), []).append(device)
    classes = [equivalent[key] for key in sorted(equivalent)]
    for counts in splits(entry.count, [len(devices) for devices in classes]):
        budget.spend()
        devices = (device for devices, count in zip(classes, counts, strict=True) for device in devices[:count])
        shares = (*earlier_shares, *(DeviceShare(*device, entry.milli) for device in devices))
        yield from choices(state, requests[1:], nodes, ties, budget, shares)
