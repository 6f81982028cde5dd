"""Finds the hosts to drain, by name, aggregate or availability zone."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from shardsched.model.errors import InvalidInput, quoted, suggestion
from shardsched.model.hosts.inventory import ZONE_KEY, Inventory


class HostSelection(NamedTuple):
    names: Sequence[str] = ()
    aggregates: Sequence[str] = ()
    zones: Sequence[str] = ()

    def hosts_in(self, inventory: Inventory, default_zone: str | None = None) -> list[str]:
        """Return the selected hosts. Raises InvalidInput for a name that selects none.

        Under Nova, a host is in `default_zone` if none of its aggregates sets a zone.
        """
        by_name = {host.name: {host.name} for host in inventory.hosts}
        by_aggregate = {aggregate.name: set(aggregate.hosts) for aggregate in inventory.aggregates}
        by_zone: dict[str, set[str]] = {}
        for aggregate in inventory.aggregates:
            if zone := aggregate.metadata.get(ZONE_KEY):
                by_zone.setdefault(zone, set()).update(aggregate.hosts)
        if default_zone:
            by_zone.setdefault(default_zone, set()).update(set(by_name).difference(*by_zone.values()))
        return sorted(
            _look_up("host", self.names, by_name)
            | _look_up("aggregate", self.aggregates, by_aggregate)
            | _look_up("zone", self.zones, by_zone)
        )


def _look_up(noun: str, names: Collection[str], hosts_by_name: Mapping[str, set[str]]) -> set[str]:
    for name in names:
        if name not in hosts_by_name:
            raise InvalidInput(f"no {noun} is named {quoted(name)}{suggestion(name, hosts_by_name)}")
        if not hosts_by_name[name]:
            raise InvalidInput(f"the {noun} {quoted(name)} has no host")
    return {host for name in names for host in hosts_by_name[name]}
