"""The code that `drain` and `rebalance` share. It plans the moves and, with --apply, starts them."""

from argparse import Namespace
from collections.abc import Sequence

from shardsched.api.validation.requests import check_lease
from shardsched.cli.commands.planning.current_fleet import open_current_fleet
from shardsched.cli.parser.moves import APPLY_DEFAULTS
from shardsched.cli.views import messages
from shardsched.cli.views.messages import Exit, exit_status_for
from shardsched.cli.views.output import abbreviate, plural
from shardsched.cli.views.planning.moves import exit_status_of, print_plan, warn_of_pause
from shardsched.cli.views.progress import Progress
from shardsched.cli.views.server_names import ServerNames
from shardsched.cli.wiring import open_ledger, open_scheduler
from shardsched.conf.loading import LoadedConfig
from shardsched.conf.settings import Settings
from shardsched.model.decision import Placed
from shardsched.model.errors import InvalidInput
from shardsched.model.hosts.host_selection import HostSelection
from shardsched.planning.rebalance.cool_down import CoolDown, PastMove, past_moves
from shardsched.planning.rebalance.mover import Mover
from shardsched.planning.rebalance.planned_fleet import PlannedFleet
from shardsched.planning.rebalance.planner import RebalanceOptions, RebalancePlan, rebalance

_NOVA_OPTIONS = ("os_cloud", "max_concurrent", "max_per_host", "timeout", "max_failures")


def plan_and_apply(
    loaded: LoadedConfig,
    args: Namespace,
    to_drain: HostSelection,
    options: RebalanceOptions,
    *,
    disable_reason: str | None = None,
    cool_down_seconds: int = 0,
) -> int:
    """Run `drain` or `rebalance`. With a `disable_reason`, --apply first disables the hosts in `to_drain`.

    After an instance has moved, it must stay on its host for `cool_down_seconds`. After repeated failures, all moves
    pause for that long.
    """
    settings = loaded.settings
    _check_apply_options(args, nova_mode=settings.nova is not None)
    max_failures = args.max_failures or APPLY_DEFAULTS["max_failures"]
    cool_down = CoolDown(cool_down_seconds, max_failures) if cool_down_seconds else None
    if settings.nova:
        from shardsched.cli.commands.planning.nova_moves import plan_and_migrate

        return plan_and_migrate(settings, args, to_drain, options, disable_reason, cool_down)
    if to_drain.names or to_drain.aggregates or to_drain.zones:
        with open_ledger(settings) as ledger:
            hosts = to_drain.hosts_to_drain(ledger.dump())
        if args.apply and disable_reason:
            _disable(settings, hosts)
        options = options._replace(drain=frozenset(hosts))
    progress = Progress("Trying moves")
    # The moves are tried in a sandbox, which is a router and workers on a temporary copy of the database.
    with progress, open_current_fleet(settings) as fleet, fleet.snapshot.sandbox(settings) as sandbox:
        mover, pause_seconds = Mover(sandbox), 0.0
        if cool_down:
            recent_moves = _read_past_moves(settings, cool_down.window, mover.fleet)
            options = cool_down.restrict(options, recent_moves)
            pause_seconds = cool_down.pause_seconds_left(recent_moves)
        plan = rebalance(mover, options, progress.advance)
    if pause_seconds:
        warn_of_pause(pause_seconds)
        if args.apply:
            return Exit.REFUSED
    print_plan(args.format, plan, ServerNames(), is_applied=args.apply)
    status = _start_moves(loaded, plan, args.lease) if args.apply and plan.moves else Exit.DONE
    return max(status, exit_status_of(plan, options.drain))


def _check_apply_options(args: Namespace, *, nova_mode: bool) -> None:
    check_lease(args.lease)
    for name in ("lease", *_NOVA_OPTIONS):
        if getattr(args, name) is None:
            continue
        option = f"--{name.replace('_', '-')}"
        if not args.apply:
            raise InvalidInput(f"{option} requires --apply")
        if name in _NOVA_OPTIONS and not nova_mode:
            raise InvalidInput(f"{option} needs Nova mode; without Nova, you carry out each move and then confirm it")
        if name == "lease" and nova_mode:
            raise InvalidInput("--lease is refused in Nova mode; use --timeout to abort a slow migration")


def _read_past_moves(settings: Settings, window: float, fleet: PlannedFleet) -> list[PastMove]:
    with open_ledger(settings) as ledger:
        recent = ledger.moves.since(ledger.now() - window)
    return list(past_moves(recent.records, recent.read_at, fleet.instances))


def _disable(settings: Settings, hosts: Sequence[str]) -> None:
    with open_ledger(settings) as ledger:
        ledger.set_enabled(hosts, enabled=False)
    messages.note(f"Disabled {abbreviate(hosts)}. Undo that with `shardsched host enable`.")


def _start_moves(loaded: LoadedConfig, plan: RebalancePlan, lease: int | None) -> Exit:
    """Start the moves in order. Stop at the first failure, because later moves may depend on earlier ones."""
    moves, status, started_count = plan.moves, Exit.DONE, 0
    if plan.hosts_to_disable:
        _disable(loaded.settings, plan.hosts_to_disable)
    try:
        with (
            Progress("Starting moves", len(moves)) as progress,
            open_scheduler(loaded) as client,
            open_ledger(loaded.settings) as ledger,
        ):
            for move in moves:
                decision = client.move(move.instance, host=move.destination, lease=lease)
                if not isinstance(decision, Placed):
                    messages.error(f"the fleet has changed, and {move.instance} cannot move: {decision.message}")
                    status = exit_status_for(decision.error)
                    break
                started_count += 1
                ledger.moves.add_started(move.instance, move.source, move.destination, move.reason, move.detail)
                progress.advance(1)
    finally:
        is_complete = started_count == len(moves)
        summary = plural(started_count, "move") if is_complete else f"the first {started_count} of {len(moves)} moves"
        messages.note(f"Started {summary}. End each with `shardsched confirm ID` or `shardsched revert ID`.")
    return status
