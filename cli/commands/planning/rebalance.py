"""The `rebalance` command, which proposes instance moves and, with --apply, starts them."""

from argparse import Namespace

from shardsched.api.validation.requests import check_lease
from shardsched.cli.commands.planning.current_fleet import open_current_fleet, require_between
from shardsched.cli.configuration import load_configuration
from shardsched.cli.server_names import read_server_names
from shardsched.cli.views import messages
from shardsched.cli.views.messages import Exit, exit_status_for
from shardsched.cli.views.output import Screen, plural, print_json
from shardsched.cli.views.packing import note_packing
from shardsched.cli.views.planning import draw_rebalance_plan
from shardsched.cli.views.progress import Progress
from shardsched.cli.wiring import open_ledger, open_scheduler
from shardsched.conf.loading import Loaded
from shardsched.db.ledger import nova_mode_error
from shardsched.model import limits
from shardsched.model.decision import Placed
from shardsched.model.errors import InvalidInput, quoted, suggestion
from shardsched.planning.rebalance import planner
from shardsched.planning.rebalance.levelling import LevelOptions
from shardsched.planning.rebalance.mover import Move, Mover


def rebalance(args: Namespace) -> int:
    loaded = load_configuration(args)
    settings = loaded.settings
    require_between("--limit", args.limit, 1, limits.INSTANCES_PER_REQUEST)
    level = _level_options(args)
    check_lease(args.lease)
    if args.lease and not args.apply:
        raise InvalidInput("--lease requires --apply")
    if args.apply and settings.nova:
        raise nova_mode_error("move")
    progress = Progress("Trying moves")
    with progress, open_current_fleet(settings) as fleet, fleet.snapshot.sandbox(settings) as sandbox:
        mover = Mover(sandbox, fleet.move_requests())
        for host in args.drain:
            if host not in mover.fleet.instances_on:
                hint = suggestion(host, mover.fleet.instances_on)
                raise InvalidInput(f"--drain: no host is named {quoted(host)}{hint}")
        options = planner.RebalanceOptions(args.limit, frozenset(args.drain), not args.no_pack, level)
        plan = planner.rebalance(mover, options, progress.advance)
    rows: list[Move | planner.Stuck] = [*plan.moves, *plan.stuck]
    names = read_server_names(settings, (row.instance for row in rows))
    if args.format == "json":
        print_json(names.add_to_json(row, row.instance) for row in rows)
    else:
        draw_rebalance_plan(Screen(), plan, names, moves_started=args.apply)
    note_packing(plan)
    if plan.hosts_to_disable and not args.apply:
        messages.note(f"Disable {', '.join(plan.hosts_to_disable)} first, or a spread will refuse some of these moves.")
    status = _start_moves(loaded, plan, args.lease) if args.apply and plan.moves else Exit.DONE
    return max(status, Exit.REFUSED if any(stuck.host in args.drain for stuck in plan.stuck) else Exit.DONE)


def _level_options(args: Namespace) -> LevelOptions | None:
    require_between("--min-gap", args.min_gap, 1, 100)
    if args.min_gap is None:
        return LevelOptions() if args.level else None
    if not args.level:
        raise InvalidInput("--min-gap requires --level")
    return LevelOptions(args.min_gap / 100)


def _start_moves(loaded: Loaded, plan: planner.RebalancePlan, lease: int | None) -> Exit:
    """Start the moves in order. Stop at the first failure, because later moves may depend on earlier ones."""
    moves, status, started = plan.moves, Exit.DONE, 0
    if plan.hosts_to_disable:
        with open_ledger(loaded.settings) as ledger:
            ledger.set_enabled(plan.hosts_to_disable, False)
        hosts = ", ".join(plan.hosts_to_disable)
        messages.note(f"Disabled {hosts}, as a spread needs. Undo that with `shardsched host enable`.")
    try:
        with Progress("Starting moves", len(moves)) as progress, open_scheduler(loaded) as client:
            for move in moves:
                decision = client.move(move.instance, host=move.destination, lease=lease)
                if not isinstance(decision, Placed):
                    messages.error(f"the fleet has changed, and {move.instance} cannot move: {decision.message}")
                    status = exit_status_for(decision.error)
                    break
                started += 1
                progress.advance(1)
    finally:
        which = plural(started, "move") if started == len(moves) else f"the first {started} of {len(moves)} moves"
        messages.note(f"Started {which}. End each with `shardsched confirm ID` or `shardsched revert ID`.")
    return status
