"""Finds the types of host that a capacity plan may add. Each new host is a copy of its type's example host."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from shardsched.model import limits
from shardsched.model.hosts.inventory import Host, Inventory
from shardsched.model.requests.request import Request
from shardsched.planning.capacity.new_hardware import NewHardware

# The number of characters to leave free in a copy's name for the suffix "-new-NUMBER".
_SUFFIX_LENGTH = 16


class HostType(NamedTuple):
    """An example host, and the aggregates that its copies join. The aggregates decide a copy's shard and zone."""

    host: Host
    aggregates: tuple[str, ...]
    hardware: NewHardware = NewHardware()

    def copies(self, taken_names: Collection[str]) -> Iterator[Host]:
        """Yield any number of copies of the example host, each with an unused name."""
        stem = self.host.name[: limits.NAME_LENGTH - _SUFFIX_LENGTH]
        names = (f"{stem}-new-{number}" for number in itertools.count(1))
        for name in (name for name in names if name not in taken_names):
            # A label whose value is the host's name, such as kubernetes.io/hostname, gets the copy's name.
            labels = {key: name if value == self.host.name else value for key, value in self.host.labels.items()}
            yield replace(self.host, name=name, labels=labels, enabled=None)


def type_of_each_host(hosts: Sequence[Host], fleet: Inventory) -> list[HostType]:
    """Return one type for each host. The hosts' aggregates are looked up in `fleet`."""
    aggregates_of_host: dict[str, list[str]] = {}
    for aggregate in sorted(fleet.aggregates, key=lambda aggregate: aggregate.name):
        for name in aggregate.hosts:
            aggregates_of_host.setdefault(name, []).append(aggregate.name)
    return [HostType(host, tuple(aggregates_of_host.get(host.name, ()))) for host in hosts]


def distinct_host_types(
    fleet: Inventory,
    hardware_by_host: Mapping[str, NewHardware],
    requests: Sequence[Request],
    excluded: Collection[str],
) -> list[HostType]:
    """Return the distinct types among the enabled hosts."""
    # A label distinguishes two types only if a request or a daemon set mentions its key.
    # A shape is a request's JSON without its id and instance names.
    request_json = b"".join({request.shape for request in requests}) + msgspec.json.encode(fleet.daemon_sets)
    keys = {key for host in fleet.hosts for key in host.labels}
    relevant_keys = {key for key in keys if msgspec.json.encode(key)[1:-1] in request_json}
    usable = [host for host in fleet.hosts if host.enabled and host.name not in excluded]
    host_types: dict[bytes, HostType] = {}
    for host, aggregates, _ in type_of_each_host(usable, fleet):
        example = replace(host, conditions=(), images=None)
        labels = {key: value for key, value in host.labels.items() if key in relevant_keys and value != host.name}
        hardware = hardware_by_host.get(host.name, NewHardware())
        # Hosts have the same type if they have the same signature and NUMA cells. PCI pools are not compared: a host
        # reports only its free PCI devices, so the pools of identical hosts can differ. The host that reports the most
        # devices becomes the example.
        signature = replace(example, name="", labels=labels, attributes={}), aggregates, hardware.children
        key = msgspec.json.encode((signature, hardware.report.cells), order="deterministic")
        if key not in host_types or hardware.device_count > host_types[key].hardware.device_count:
            host_types[key] = HostType(example, aggregates, hardware)
    return list(host_types.values())
