"""Translates the NUMA topology and PCI requests of a RequestSpec into a `Guest`, the engine's form of those needs."""

from collections.abc import Mapping

from oslo_utils.strutils import bool_from_string

from shardsched.adapters.nova.objects.request_spec import NetworkMetadata, NumaCell, PciRequest, RequestSpec
from shardsched.adapters.nova.releases import BehaviorChange, CloudRelease
from shardsched.model.numa.guest import Guest, GuestCell, GuestPciRequest, Networks, Tags

# These keys of a PCI spec are for Placement. No PCI pool has them as tags.
_NOT_TAGS = frozenset(("resource_class", "traits", "rp_uuids"))


def guest_of(spec: RequestSpec, release: CloudRelease, *, pack_cells: bool) -> Guest | None:
    topology = spec.numa_topology
    devices = tuple(map(_pci_request, spec.pci_requests.requests))
    if not topology.cells:
        return Guest(devices=devices) if devices else None
    isolates_emulator = topology.emulator_threads_policy == "isolate"
    cells = tuple(_cell(cell, release) for cell in topology.cells)
    return Guest(cells, isolates_emulator, devices, networks_of(spec.network_metadata), pack_cells)


def networks_of(metadata: NetworkMetadata) -> Networks:
    return Networks(tuple(sorted(metadata.physnets)), metadata.tunneled)


def tags_of(fields: Mapping[str, object]) -> Tags:
    """Convert a PCI spec to sorted, lowercase (key, value) pairs, the form in which PCI pools are compared."""

    def text(key: str, value: object) -> str:
        return str(bool_from_string(value) if key == "remote_managed" else value).lower()

    keys = sorted(key for key in fields if key not in _NOT_TAGS)
    return tuple((key, None if fields[key] is None else text(key, fields[key])) for key in keys)


def _cell(cell: NumaCell, release: CloudRelease) -> GuestCell:
    shared, dedicated = len(cell.cpuset), len(cell.pcpuset)
    if cell.cpu_policy == "dedicated":
        # A spec stored before Nova added `pcpuset` has its dedicated CPUs in `cpuset`.
        shared, dedicated = 0, dedicated or shared
    is_pinned = cell.cpu_policy in ("dedicated", "mixed")
    return GuestCell(
        cell.memory,
        shared,
        dedicated if is_pinned else None,
        cell.cpu_thread_policy,
        cell.pagesize,
        # Older releases check a pinned guest against the cell's total free memory, not its free pages of one size.
        needs_free_memory=is_pinned and not release.has(BehaviorChange.PINNED_GUESTS_NEED_FREE_PAGES),
    )


def _pci_request(request: PciRequest) -> GuestPciRequest:
    return GuestPciRequest(request.count, tuple(map(tags_of, request.spec)), request.numa_policy or "legacy")
