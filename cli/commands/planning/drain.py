"""The `drain` command, which plans the moves off some hosts and, with --apply, disables the hosts and empties them."""

import sys
from argparse import Namespace

from shardsched.cli.commands.planning.moves import plan_and_apply
from shardsched.cli.configuration import load_configuration
from shardsched.model.errors import InvalidInput
from shardsched.model.hosts.host_selection import HostSelection
from shardsched.model.text.names import check_name
from shardsched.planning.rebalance.planner import RebalanceOptions

_DEFAULT_REASON = "drained by shardsched"


def drain(args: Namespace) -> int:
    selection = HostSelection(args.hosts, args.aggregate, args.zone)
    if sum(map(bool, (selection.names, selection.aggregates, selection.zones))) != 1:
        raise InvalidInput("name the hosts to drain in exactly one way: as HOST, with --aggregate or with --zone")
    loaded = load_configuration(args)
    if args.reason is not None:
        check_name(args.reason, ("--reason",))
    if loaded.settings.nova is None and (args.reason is not None or args.format == "shell"):
        raise InvalidInput(f"{'--reason' if args.reason else '--format shell'} needs Nova mode")
    if args.apply and args.format == "shell":
        raise InvalidInput("--format shell prints commands for you to run, so it cannot be used with --apply")
    options = RebalanceOptions(max_moves=sys.maxsize, consolidate=False, drain_only=True)
    return plan_and_apply(loaded, args, selection, options, disable_reason=args.reason or _DEFAULT_REASON)
