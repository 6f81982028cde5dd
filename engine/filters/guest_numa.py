"""Nova's filters for guests with NUMA cells or PCI devices. The compute does the pinning, so they foresee it."""

from collections.abc import Hashable, Sequence

import numpy as np
from msgspec.structs import replace

from shardsched.engine.filters.terms import terms_of
from shardsched.engine.framework.plugins import Filter
from shardsched.engine.numa.guest.in_flight import PendingGuests, lack
from shardsched.engine.table.columns import Mask
from shardsched.engine.table.host_table import HostTable
from shardsched.model.fleet import Node, NodeUsage
from shardsched.model.numa.guest import DeviceProviders, Guest
from shardsched.model.request import Request

_HOSTS_NAMED = 2


class _GuestFilter(Filter):
    def _judged(self, guest: Guest) -> Guest | None:
        """The part of the guest that this filter judges, if it has any."""
        raise NotImplementedError

    def applies(self, request: Request) -> bool:
        return (guest := terms_of(request).guest) is not None and self._judged(guest) is not None

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        guest, offers = self._guest(request), terms_of(request).device_offers
        if offers is None:
            states = hosts.alike(PendingGuests, _describe)
            return states.answers(guest, lambda some: [not lack(each, guest) for each in some]) > 0
        verdicts = (
            node.uuid in offers and not _lack(hosts, row, guest, offers[node.uuid])
            for row, node in enumerate(hosts.nodes)
        )
        return np.fromiter(verdicts, bool, len(hosts))

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        guest, offers = self._guest(request), terms_of(request).device_offers or {}
        rows = sorted(left.nonzero()[0].tolist(), key=lambda row: not hosts.usage(row).report)[:_HOSTS_NAMED]
        lacks = {hosts.nodes[row].host: _lack(hosts, row, guest, offers.get(hosts.nodes[row].uuid)) for row in rows}
        return "; ".join(f"{host} {text or 'has no providers with such devices free'}" for host, text in lacks.items())

    def _guest(self, request: Request) -> Guest:
        return self._judged(terms_of(request).guest or Guest()) or Guest()


class NUMATopologyFilter(_GuestFilter):
    """The guest's cells fit the host's, with its devices and networks as near as it asks."""

    def _judged(self, guest: Guest) -> Guest | None:
        return guest if guest.cells else None


class PciPassthroughFilter(_GuestFilter):
    """The host's pools have the guest's devices, wherever they are."""

    def _judged(self, guest: Guest) -> Guest | None:
        return Guest(devices=guest.devices) if guest.devices else None


def _describe(node: Node, usage: NodeUsage) -> tuple[Hashable, PendingGuests]:
    prospect = PendingGuests.of(usage)
    return prospect, prospect


def _lack(hosts: HostTable, row: int, guest: Guest, offered: Sequence[DeviceProviders] | None) -> str | None:
    prospect, text = PendingGuests.of(hosts.usage(row)), None
    for providers in offered or [()]:
        if not (text := lack(prospect, replace(guest, providers=providers))):
            break
    return text
