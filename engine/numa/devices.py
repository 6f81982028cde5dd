"""Chooses an instance's devices, such as GPUs, on one host.

An instance may take a share of a device, in thousandths (`milli`). Devices with the same model, NUMA node and free
share are treated as interchangeable.
"""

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


def device_choices(
    state: HostNumaState,
    requests: Sequence[DevicesWanted],
    nodes: Collection[int],
    tie_breaks: TieBreaks,
    budget: SearchBudget,
    earlier_shares: tuple[DeviceShare, ...] = (),
) -> Iterator[tuple[DeviceShare, ...]]:
    """Yield each distinct way to meet the device `requests` on the NUMA `nodes`, preferring the fullest devices.

    No device is used for two of the requests. `earlier_shares` has the devices that the recursion has chosen so far.
    """
    if not requests:
        yield earlier_shares
        return
    wanted = requests[0]
    taken_ids = {share.id for share in earlier_shares}
    current = tie_breaks.current_assignment
    current_ids = {share.id for share in current.devices} if current else set()
    interchangeable: dict[tuple[bool, int, int, str], list[HostDevice]] = {}
    for device in matching_devices(state.masks, wanted):
        free = state.free_devices[device.id]
        if free >= wanted.milli and device.node in nodes and device.id not in taken_ids:
            key = device.id not in current_ids, free, device.node, device.model
            interchangeable.setdefault(key, []).append(device)
    # The sort puts the devices that the instance already has first, and then those with the smallest free share.
    groups = [interchangeable[key] for key in sorted(interchangeable)]
    # Try each way to divide the wanted number of devices among these groups of interchangeable devices.
    for counts in splits(wanted.count, [len(group) for group in groups]):
        budget.spend()
        devices = (device for group, count in zip(groups, counts, strict=True) for device in group[:count])
        shares = (*earlier_shares, *(DeviceShare(*device, wanted.milli) for device in devices))
        yield from device_choices(state, requests[1:], nodes, tie_breaks, budget, shares)
