"""Nova's filters that predict whether nova-compute can fit a guest's NUMA cells and PCI devices on a host."""

from collections.abc import Hashable, Sequence

import numpy as np
from msgspec.structs import replace

from shardsched.engine.columns import Mask
from shardsched.engine.numa.guest.in_flight import PendingGuests, failure_reason
from shardsched.engine.plugins.base import Filter
from shardsched.engine.table.host_table import HostTable
from shardsched.model.fleet import Node, NodeUsage
from shardsched.model.numa.guest import DeviceProviders, Guest
from shardsched.model.request import Request

_MAX_HOSTS_NAMED = 2


class _GuestFilter(Filter):
    def _checked_part(self, guest: Guest) -> Guest | None:
        """Return the part of the guest that this filter checks, or None if there is none."""
        raise NotImplementedError

    def applies(self, request: Request) -> bool:
        return (guest := request.overrides.guest) is not None and self._checked_part(guest) is not None

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        guest, provider_devices = self._guest(request), request.overrides.provider_devices
        if provider_devices is None:
            states = hosts.distinct_states(PendingGuests, _describe)
            return states.evaluate(guest, lambda distinct: [not failure_reason(host, guest) for host in distinct]) > 0
        results = (
            node.uuid in provider_devices and not _find_shortage(hosts, row, guest, provider_devices[node.uuid])
            for row, node in enumerate(hosts.nodes)
        )
        return np.fromiter(results, bool, len(hosts))

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        guest, provider_devices = self._guest(request), request.overrides.provider_devices or {}
        rows = sorted(left.nonzero()[0].tolist(), key=lambda row: not hosts.usage(row).numa_report)[:_MAX_HOSTS_NAMED]
        reasons = {}
        for row in rows:
            node = hosts.nodes[row]
            reasons[node.host] = _find_shortage(hosts, row, guest, provider_devices.get(node.uuid))
        no_providers = "has no providers with such devices free"
        return "; ".join(f"{host} {text or no_providers}" for host, text in reasons.items())

    def _guest(self, request: Request) -> Guest:
        return self._checked_part(request.overrides.guest or Guest()) or Guest()


class NUMATopologyFilter(_GuestFilter):
    """Passes the hosts whose NUMA cells fit the guest's cells, with the requested device and network affinity."""

    def _checked_part(self, guest: Guest) -> Guest | None:
        return guest if guest.cells else None


class PciPassthroughFilter(_GuestFilter):
    """Passes the hosts whose PCI pools have the guest's devices, on any NUMA cell."""

    def _checked_part(self, guest: Guest) -> Guest | None:
        return Guest(devices=guest.devices) if guest.devices else None


def _describe(node: Node, usage: NodeUsage) -> tuple[Hashable, PendingGuests]:
    pending = PendingGuests.of(usage)
    return pending, pending


def _find_shortage(hosts: HostTable, row: int, guest: Guest, choices: Sequence[DeviceProviders] | None) -> str | None:
    pending = PendingGuests.of(hosts.usage(row))
    for providers in choices or [()]:
        if not (reason := failure_reason(pending, replace(guest, providers=providers))):
            break
    return reason
