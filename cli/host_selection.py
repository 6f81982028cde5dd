"""Selects hosts by the options --host, --aggregate and --zone."""

from argparse import Namespace

from shardsched.conf.settings import Settings
from shardsched.db.ledger import Ledger
from shardsched.model.hosts.host_selection import HostSelection
from shardsched.model.reports.call_results import all_rows


def select_hosts(args: Namespace, ledger: Ledger, settings: Settings) -> set[str] | None:
    """Return the names of the selected hosts, or None if no option is given."""
    if not any(selection := HostSelection(args.hosts, args.aggregates, args.zones)):
        return None
    default_zone = settings.nova.requests.default_availability_zone if settings.nova else None
    return selection.select({host.name for host in all_rows(ledger.hosts)}, ledger.all_aggregates(), default_zone)
