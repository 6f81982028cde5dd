"""The `daemon-set list` and `daemon-set remove` commands.

As in Kubernetes, a daemon set runs one instance on every matching host. `inventory load` adds or changes daemon sets.
"""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from shardsched.api.validation.requests import parse_names
from shardsched.cli.configuration import load_configuration
from shardsched.cli.views import messages
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import RightAligned, Screen, abbreviate, plural, print_json, print_result
from shardsched.cli.views.resources import format_resources
from shardsched.cli.wiring import open_ledger, open_ledger_for_update
from shardsched.conf.routing.matching import routed_shards
from shardsched.conf.settings import Route
from shardsched.db.ledger import Ledger
from shardsched.model import limits
from shardsched.model.errors import quoted
from shardsched.model.hosts import daemon_sets


def list_daemon_sets(args: Namespace) -> int:
    settings = load_configuration(args).settings
    with open_ledger(settings) as ledger:
        rows = _summarize_daemon_sets(ledger, settings.router.routes)
    if args.format == "json":
        print_json(rows)
    elif rows:
        cells = (
            [row["name"], format_resources(row["resources"]), row["placed"], abbreviate(row["missing"], 3) or "-"]
            for row in rows
        )
        Screen().table(["DAEMON SET", "RESOURCES", RightAligned("PLACED"), "MISSING ON"], cells)
    else:
        messages.note("No daemon sets. Add some under `daemon_sets` in a file for `shardsched inventory load`.")
    return Exit.DONE


def remove(args: Namespace) -> int:
    names = parse_names(args.names, "NAME", limits.DAEMON_SETS)
    with open_ledger_for_update(load_configuration(args).settings) as ledger:
        result = ledger.remove(hosts=(), daemon_set_names=names)
    for name in result.unknown:
        messages.warn(f"no daemon set is named {quoted(name)}")
    print_result(args.format, result, f"Removed {plural(len(result.daemon_sets), 'daemon set')}.")
    return Exit.DONE


def _summarize_daemon_sets(ledger: Ledger, routes: Sequence[Route]) -> list[dict[str, Any]]:
    """Return a row for each daemon set, with its number of instances and the matching hosts that lack an instance."""
    stored_sets = ledger.daemon_sets.read_sets()
    shards = sorted(ledger.shard_names()) if stored_sets else []
    nodes = [node for shard in shards for node in ledger.shard_view(shard).refresh().nodes]
    placed_instances: set[str] = set()
    for shard in shards:
        _sets, daemons = ledger.daemon_sets.read_placed(shard, hosts=None)
        placed_instances.update(daemon.instance for daemon in daemons)
    rows = []
    for daemon_set in stored_sets:
        name = daemon_set.name
        count = sum(daemon_sets.daemon_set_name(instance) == name for instance in placed_instances)
        allowed_shards = routed_shards(routes, daemon_sets.request_for(daemon_set, host=""))
        missing_hosts = sorted(
            node.host
            for node in nodes
            if daemon_sets.instance_name(name, node.host) not in placed_instances
            and daemon_sets.should_run_on(daemon_set, node, allowed_shards)
        )
        rows.append({"name": name, "resources": daemon_set.resources, "placed": count, "missing": missing_hosts})
    return rows
