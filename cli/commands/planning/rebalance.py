"""The `rebalance` command, which proposes instance moves and, with --apply, starts them."""

from argparse import Namespace

from shardsched.cli.commands.planning.current_fleet import require_between
from shardsched.cli.commands.planning.moves import plan_and_apply
from shardsched.cli.configuration import load_configuration
from shardsched.cli.parser.moves import DEFAULT_COOL_DOWN
from shardsched.db.moves import RETENTION_SECONDS
from shardsched.model import limits
from shardsched.model.errors import InvalidInput
from shardsched.planning.rebalance.host_selection import HostSelection
from shardsched.planning.rebalance.levelling import LevelOptions
from shardsched.planning.rebalance.planner import RebalanceOptions


def rebalance(args: Namespace) -> int:
    loaded = load_configuration(args)
    require_between("--limit", args.limit, 1, limits.INSTANCES_PER_REQUEST)
    options = RebalanceOptions(args.limit, consolidate=not args.no_pack, level=_level_options(args))
    return plan_and_apply(loaded, args, HostSelection(args.drain), options, cool_down_seconds=_cool_down_seconds(args))


def _level_options(args: Namespace) -> LevelOptions | None:
    require_between("--min-gap", args.min_gap, 1, 100)
    if args.min_gap is None:
        return LevelOptions() if args.level else None
    if not args.level:
        raise InvalidInput("--min-gap requires --level")
    return LevelOptions(args.min_gap / 100)


def _cool_down_seconds(args: Namespace) -> int:
    require_between("--cool-down", args.cool_down, 0, RETENTION_SECONDS)
    if args.cool_down is None:
        return DEFAULT_COOL_DOWN if args.level else 0
    if not args.level:
        raise InvalidInput("--cool-down requires --level")
    return int(args.cool_down)
