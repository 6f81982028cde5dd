"""Predicts the nested providers, NUMA cells and PCI pools that an empty copy of a Nova host would report."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from shardsched.model.hosts.fleet import Node, NodeUsage
from shardsched.model.numa.guest import HostNumaReport, PciPool, Tags, read_report
from shardsched.model.providers import Provider
from shardsched.model.requests.request import Request


class NewHardware(NamedTuple):
    """The parts of a Nova host that an inventory cannot describe: its child providers, NUMA cells and PCI pools.

    Each copy of the host gets new provider uuids, so in `report` a PCI pool's `provider` is not a uuid but an
    index into `children`.
    """

    children: tuple[Provider, ...] = ()
    report: HostNumaReport = HostNumaReport()

    @property
    def device_count(self) -> int:
        return sum(pool.free for pool in self.report.pools)

    def report_with(self, child_uuids: Sequence[str]) -> HostNumaReport:
        """Return the report of one copy, whose child providers have these uuids."""
        pools = (
            pool.on_provider(child_uuids[int(pool.provider)]) if pool.provider else pool for pool in self.report.pools
        )
        return replace(self.report, pools=tuple(pools))


def requested_device_tags(requests: Sequence[Request]) -> dict[str, Tags]:
    """For each resource class that the requests use for a PCI device, return the tags that such a device needs."""
    return {
        name: guest.devices[group.device].specs[0]
        for request in requests
        if (guest := request.overrides.guest)
        for query in request.overrides.provider_queries
        for group in query.groups
        if group.device is not None
        for name, _ in group.resources
    }


def predict_hardware(node: Node, usage: NodeUsage, tags_by_class: Mapping[str, Tags]) -> NewHardware:
    """Return the hardware that an empty copy of the node would report.

    A compute node reports only its free PCI devices, so the total number of devices is read from Placement.
    """
    report = read_report(usage.numa_report)
    untracked = (pool for pool in report.pools if pool.provider is None)
    pools = (*untracked, *_tracked_pools(node, report, tags_by_class))
    cells = tuple(cell.without_guests() for cell in report.cells)
    return NewHardware(node.children, replace(report, cells=cells, pools=pools))


def _tracked_pools(node: Node, report: HostNumaReport, tags_by_class: Mapping[str, Tags]) -> Iterator[PciPool]:
    """Yield the PCI pools that are tracked in Placement, with all of their devices free."""
    reported = {pool.provider: pool for pool in report.pools}
    for position, (uuid, child) in enumerate(zip(node.child_uuids, node.children, strict=True)):
        for name, resource in child.resources:
            if pool := reported.get(uuid):
                yield replace(pool, free=resource.capacity).on_provider(str(position))
            elif name in tags_by_class:
                # The node reports no pool for this provider, because all of its devices are in use. Their NUMA cell
                # is therefore unknown.
                yield PciPool(resource.capacity, tags_by_class[name]).on_provider(str(position))
