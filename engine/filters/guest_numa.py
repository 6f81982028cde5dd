"""Nova's filters that predict whether nova-compute can fit a guest's NUMA cells and PCI devices on a host.

A guest is an instance from Nova, described by its NUMA and PCI needs.
"""

from collections.abc import Hashable

from shardsched.engine.columns import Mask
from shardsched.engine.numa.guest.in_flight import ReportWithInFlightGuests, failure_reason
from shardsched.engine.plugins.base import Filter
from shardsched.engine.providers.fit import ProviderFit, has_devices
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts.fleet import Node, NodeUsage
from shardsched.model.numa.guest import Guest
from shardsched.model.requests.request import Request

_MAX_HOSTS_NAMED = 2


class _GuestFilter(Filter):
    def _checked_part(self, guest: Guest) -> Guest | None:
        """Return the part of the guest that this filter checks, or None if there is none."""
        raise NotImplementedError

    def applies(self, request: Request) -> bool:
        return (guest := request.overrides.guest) is not None and self._checked_part(guest) is not None

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        guest = self._guest(request)
        if has_devices(request.overrides.provider_queries):
            return ProviderFit(hosts, request).passing_nodes(guest)
        states = hosts.distinct_states(ReportWithInFlightGuests, _key_and_state)
        return states.evaluate(guest, lambda distinct: [not failure_reason(host, guest) for host in distinct]) > 0

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        """Say why a few of the remaining hosts (`left`) fail. Hosts that report a NUMA topology are chosen first."""
        rows = sorted(left.nonzero()[0].tolist(), key=lambda row: not hosts.usage(row).numa_report)[:_MAX_HOSTS_NAMED]
        reasons = {
            hosts.nodes[row].host: failure_reason(ReportWithInFlightGuests.of(hosts.usage(row)), self._guest(request))
            for row in rows
        }
        no_providers = "has no resource providers with enough of the requested devices free"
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


def _key_and_state(node: Node, usage: NodeUsage) -> tuple[Hashable, ReportWithInFlightGuests]:
    """Return the key by which the table groups equal nodes, and the state that they share."""
    host_state = ReportWithInFlightGuests.of(usage)
    return host_state, host_state
