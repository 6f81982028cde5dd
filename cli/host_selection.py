"""Selects hosts by the options --host, --aggregate and --zone."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Collection, Mapping

from shardsched.conf.settings import Settings
from shardsched.db.ledger import Ledger
from shardsched.model.errors import InvalidInput, quoted, suggestion
from shardsched.model.hosts.inventory import ZONE_KEY
from shardsched.model.reports.call_results import all_rows


def select_hosts(args: Namespace, ledger: Ledger, settings: Settings) -> set[str] | None:
    """Return the names of the selected hosts, or None if no option is given. Raises InvalidInput for an unknown name.

    A host must match every option that is given. If an option is repeated, any one of its values is enough.
    """
    if not (args.hosts or args.aggregates or args.zones):
        return None
    selected = {host.name for host in all_rows(ledger.hosts)}
    aggregates = ledger.all_aggregates()
    hosts_by_zone: dict[str, set[str]] = defaultdict(set)
    for aggregate in aggregates:
        if zone := aggregate.metadata.get(ZONE_KEY):
            hosts_by_zone[zone].update(aggregate.hosts)
    if settings.nova and (without_zone := selected.difference(*hosts_by_zone.values())):
        hosts_by_zone[settings.nova.requests.default_availability_zone].update(without_zone)
    # Each entry has an option's name, the values that were given, and the hosts that each valid value selects.
    options: list[tuple[str, list[str], Mapping[str, Collection[str]]]] = [
        ("host", args.hosts, {host: (host,) for host in selected}),
        ("aggregate", args.aggregates, {aggregate.name: aggregate.hosts for aggregate in aggregates}),
        ("zone", args.zones, hosts_by_zone),
    ]
    for kind, names, hosts_by_name in options:
        for name in names:
            if name not in hosts_by_name:
                raise InvalidInput(f"--{kind}: no {kind} is named {quoted(name)}{suggestion(name, hosts_by_name)}")
        if names:
            selected &= {host for name in names for host in hosts_by_name[name]}
    return selected
