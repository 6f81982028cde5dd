"""Selects hosts by name, aggregate or availability zone."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from shardsched.model.errors import InvalidInput, quoted, suggestion
from shardsched.model.hosts.inventory import ZONE_KEY, Aggregate, Inventory


class HostSelection(NamedTuple):
    """A host is selected if it matches at least one item of each list that is not empty.

    The methods take `default_zone`, which is Nova's zone for a host whose aggregates set no zone.
    """

    names: Sequence[str] = ()
    aggregates: Sequence[str] = ()
    zones: Sequence[str] = ()

    def select(
        self, hosts: set[str], aggregates: Sequence[Aggregate], default_zone: str | None, *, is_drain: bool = False
    ) -> set[str]:
        """Return the selected hosts. Raises InvalidInput for an unknown name, or for draining an empty aggregate."""
        # Each entry has a noun for error messages, the names that were given, and the hosts of each valid name.
        criteria: list[tuple[str, Sequence[str], Mapping[str, Collection[str]]]] = [
            ("host", self.names, {host: (host,) for host in hosts}),
            ("aggregate", self.aggregates, {aggregate.name: aggregate.hosts for aggregate in aggregates}),
            ("zone", self.zones, _hosts_by_zone(hosts, aggregates, default_zone)),
        ]
        for noun, names, hosts_by_name in criteria:
            for name in names:
                if name not in hosts_by_name:
                    option = "" if is_drain else f"--{noun}: "  # `drain` takes its hosts as plain arguments.
                    raise InvalidInput(f"{option}no {noun} is named {quoted(name)}{suggestion(name, hosts_by_name)}")
                if is_drain and not hosts_by_name[name]:
                    raise InvalidInput(f"the {noun} {quoted(name)} has no host")
            if names:
                hosts = hosts & {host for name in names for host in hosts_by_name[name]}
        return hosts

    def hosts_to_drain(self, inventory: Inventory, default_zone: str | None = None) -> list[str]:
        """Return the selected hosts, sorted. Unlike in `select`, a selection that names nothing has no hosts."""
        hosts = {host.name for host in inventory.hosts}
        return sorted(self.select(hosts, inventory.aggregates, default_zone, is_drain=True)) if any(self) else []


def _hosts_by_zone(hosts: set[str], aggregates: Iterable[Aggregate], default_zone: str | None) -> dict[str, set[str]]:
    by_zone: dict[str, set[str]] = defaultdict(set)
    for aggregate in aggregates:
        if zone := aggregate.metadata.get(ZONE_KEY):
            by_zone[zone].update(aggregate.hosts)
    if default_zone and (without_zone := hosts.difference(*by_zone.values())):
        by_zone[default_zone].update(without_zone)
    return by_zone
