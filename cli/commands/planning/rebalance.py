"""The `rebalance` command, which proposes instance moves and, with --apply, starts them.

By default the moves pack instances onto fewer hosts. With --level, the moves instead make the hosts' utilization more
even, which is called "levelling".
"""

from argparse import Namespace

from shardsched.cli.commands.planning.current_fleet import require_between
from shardsched.cli.commands.planning.moves import plan_and_apply
from shardsched.cli.configuration import load_configuration
from shardsched.cli.parser.moves import DEFAULT_COOL_DOWN
from shardsched.cli.views import messages
from shardsched.cli.views.output import plural
from shardsched.cli.wiring import open_ledger
from shardsched.conf.settings import Settings
from shardsched.db.moves import RETENTION_SECONDS
from shardsched.model import limits
from shardsched.model.errors import InvalidInput
from shardsched.model.hosts.host_selection import HostSelection
from shardsched.planning.rebalance.levelling import LevelOptions
from shardsched.planning.rebalance.planner import RebalanceOptions


def rebalance(args: Namespace) -> int:
    loaded = load_configuration(args)
    require_between("--limit", args.limit, 1, limits.INSTANCES_PER_REQUEST)
    options = RebalanceOptions(max_moves=args.limit, consolidate=not args.no_pack, level=_level_options(args))
    if args.level and not args.by_allocations:
        _warn_of_stale_load(loaded.settings)
    return plan_and_apply(loaded, args, HostSelection(args.drain), options, cool_down_seconds=_cool_down_seconds(args))


def _level_options(args: Namespace) -> LevelOptions | None:
    require_between("--min-gap", args.min_gap, 1, 100)
    if not args.level:
        if args.min_gap is not None or args.by_allocations:
            raise InvalidInput(f"{'--by-allocations' if args.by_allocations else '--min-gap'} requires --level")
        return None
    options = LevelOptions(by_allocations=args.by_allocations)
    return options if args.min_gap is None else options._replace(min_gap=args.min_gap / 100)


def _warn_of_stale_load(settings: Settings) -> None:
    with open_ledger(settings, warn_if_stale=False) as ledger:
        stale_count = sum(shard_coverage.stale for shard_coverage in ledger.loads.coverage().values())
    if stale_count:
        hosts = plural(stale_count, "host")
        advice = "list them with `shardsched host load`, or include them with --by-allocations"
        messages.warn(f"the load of {hosts} is stale, and --level skips such hosts; {advice}")


def _cool_down_seconds(args: Namespace) -> int:
    require_between("--cool-down", args.cool_down, 0, RETENTION_SECONDS)
    if args.cool_down is None:
        return DEFAULT_COOL_DOWN if args.level else 0
    if not args.level:
        raise InvalidInput("--cool-down requires --level")
    return int(args.cool_down)
