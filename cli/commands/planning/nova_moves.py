"""Runs `drain` and `rebalance` in Nova mode, where --apply carries out the moves as migrations and waits for them."""

import signal
from argparse import Namespace
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager

from shardsched.adapters.nova.databases.nova_databases import NovaDatabases
from shardsched.adapters.nova.migration.compute_api import ComputeApi
from shardsched.adapters.nova.migration.executor import ApplyOptions, MigrationExecutor
from shardsched.adapters.nova.migration.migrator import Migrator
from shardsched.adapters.nova.migration.movable_servers import MoveExclusions
from shardsched.adapters.nova.migration.openstack_commands import drain_commands
from shardsched.adapters.nova.migration.server_states import read_compute_hosts
from shardsched.adapters.nova.migration.start_order import ConcurrencyLimits
from shardsched.cli.commands.planning.current_fleet import warn_of_out_of_tree_classes
from shardsched.cli.parser.moves import APPLY_DEFAULTS
from shardsched.cli.server_names import read_server_names
from shardsched.cli.services.nova import open_replay, refresh_mirror
from shardsched.cli.views import messages
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import abbreviate
from shardsched.cli.views.planning.migrations import RunDisplay
from shardsched.cli.views.planning.moves import exit_status_of, print_plan, print_shell_script, warn_of_pause
from shardsched.cli.views.progress import Progress
from shardsched.cli.views.server_names import ServerNames
from shardsched.conf.settings import NovaSettings, Settings
from shardsched.model.errors import InvalidInput, SchedulerError, Unreachable
from shardsched.model.hosts.host_selection import HostSelection
from shardsched.planning.rebalance.cool_down import CoolDown
from shardsched.planning.rebalance.nova_planner import NovaPlanner
from shardsched.planning.rebalance.planner import RebalanceOptions, RebalancePlan

# nova-compute disables its own host while libvirt is down. The reason that it gives starts with this prefix.
_AUTOMATIC_REASON_PREFIX = "AUTO: "
_RESUME_HINT = "The migrations that have started continue. Run the command again to wait for them and to resume."


def plan_and_migrate(
    settings: Settings,
    args: Namespace,
    to_drain: HostSelection,
    options: RebalanceOptions,
    disable_reason: str | None,
    cool_down: CoolDown | None,
) -> int:
    nova = settings.nova
    assert nova
    with ExitStack() as stack:
        api = stack.enter_context(closing(ComputeApi(args.os_cloud))) if args.apply else None
        databases = stack.enter_context(closing(NovaDatabases(nova)))
        with Progress("Reading the cloud"):
            # A Replay schedules Nova's requests in this process, as dry runs.
            replay = stack.enter_context(open_replay(settings, nova))
            if any(to_drain):  # True if it names any host, aggregate or zone.
                hosts = to_drain.hosts_to_drain(replay.ledger.dump(), nova.requests.default_availability_zone)
                options = options._replace(drain=frozenset(hosts))
        warn_of_out_of_tree_classes(settings, replay.ledger.shard_aggregates())
        if disable_reason:
            _warn_of_auto_disabled_hosts(databases, nova, options.drain)
        # With --apply, the mirror (our copy of Nova's data) is refreshed for each new plan. Without --apply there is
        # only one plan, and `open_replay` has just refreshed the mirror.
        refresh = (lambda: refresh_mirror(replay.ledger, settings)) if api else (lambda: None)
        planner = NovaPlanner(replay, databases, settings, options, cool_down, refresh)
        # After repeated failures, no move may start until a pause has passed.
        if pause_seconds := planner.pause_seconds_left():
            warn_of_pause(pause_seconds)
        if api is None:
            return _propose(planner, databases, settings, args, options, disable_reason)
        _check_credentials(api, databases, nova)
        if disable_reason:
            _disable(api, options.drain, disable_reason)
        migrator = Migrator(replay.ledger.moves, databases, api)
        executor = MigrationExecutor(
            migrator, planner, _apply_options(args, options), MoveExclusions(), replay.ledger.now()
        )
        if pause_seconds:
            # The executor starts no move, but still finishes the moves that an earlier, killed command had started.
            executor.stop_reason = "the last moves failed"
        else:
            with Progress("Trying moves"):
                executor.plan()
        if hosts := list(planner.latest.hosts_to_disable):
            _disable(api, hosts, "drained by shardsched rebalance")
        try:
            return _apply(executor, planner, settings, args.format, options)
        except InvalidInput as error:
            # The exit status of InvalidInput tells the user that nothing was changed. By now, hosts may have been
            # disabled and migrations may have started, so raise another type of error.
            raise SchedulerError(f"{error}\n{_RESUME_HINT}") from None
        except (SchedulerError, KeyboardInterrupt, BrokenPipeError) as error:
            error.add_note(_RESUME_HINT)
            raise


def _propose(
    planner: NovaPlanner,
    databases: NovaDatabases,
    settings: Settings,
    args: Namespace,
    options: RebalanceOptions,
    disable_reason: str | None,
) -> int:
    """Print the plan, or the `openstack` commands that would carry it out. Nothing is changed."""
    assert settings.nova
    with Progress("Trying moves"):
        migrations = planner.plan(MoveExclusions(), options.max_moves)
    for error in planner.cell_errors:
        messages.warn(f"some servers are not considered for moves: {error}")
    plan, names = planner.latest, _names_in(planner.latest, settings)
    if args.format == "shell" and disable_reason:
        hosts = read_compute_hosts(databases, settings.nova.service_down_time)
        to_disable = set(options.drain).difference(name for name, host in hosts.items() if host.disabled_reason)
        print_shell_script(drain_commands(sorted(to_disable), disable_reason, migrations), plan, names)
    else:
        print_plan(args.format, plan, names, is_applied=False)
    return exit_status_of(plan, options.drain)


def _apply(
    executor: MigrationExecutor, planner: NovaPlanner, settings: Settings, output_format: str, options: RebalanceOptions
) -> int:
    """Run the migrations, print their progress and a summary, and return the exit status."""
    first_plan = planner.latest
    if output_format == "table" and not executor.stop_reason:
        print_plan(output_format, first_plan, _names_in(first_plan, settings), is_applied=True)
    with Progress("Moving", total=0) as progress, _deferred_interrupt() as is_interrupted:
        display = RunDisplay(output_format, progress, lambda instance: read_server_names(settings, [instance]))
        executor.run(display, is_interrupted)
    plan, state = planner.latest, executor.state
    # A plan that was made during a server's migration may list that server as stuck (unable to move). Such an entry is
    # dropped if the migration has since completed.
    moved_off = {(move.instance, move.source) for move in state.completed}
    plan = plan._replace(stuck=[row for row in plan.stuck if (row.instance, row.host) not in moved_off])
    display.summarize(state, executor.running, plan, _names_in(plan, settings), _hosts_to_empty(options))
    if is_interrupted():
        return Exit.INTERRUPTED
    # `drain` makes one more plan at its end, so `plan.moves` has the movable servers that are still on the hosts.
    is_unfinished = plan.moves if options.drain_only else executor.stop_reason or state.not_moved
    return Exit.REFUSED if is_unfinished or executor.running else exit_status_of(plan, options.drain)


def _hosts_to_empty(options: RebalanceOptions) -> Collection[str]:
    """Return the hosts that must be empty before the run ends. Only `drain` has such hosts."""
    return options.drain if options.drain_only else ()


def _apply_options(args: Namespace, options: RebalanceOptions) -> ApplyOptions:
    values = {name: getattr(args, name) or default for name, default in APPLY_DEFAULTS.items()}
    limits = ConcurrencyLimits(values["max_concurrent"], values["max_per_host"])
    return ApplyOptions(limits, values["timeout"], values["max_failures"], options.max_moves, _hosts_to_empty(options))


def _warn_of_auto_disabled_hosts(databases: NovaDatabases, nova: NovaSettings, drained_hosts: Collection[str]) -> None:
    for name, host in sorted(read_compute_hosts(databases, nova.service_down_time).items()):
        if name in drained_hosts and (host.disabled_reason or "").startswith(_AUTOMATIC_REASON_PREFIX):
            messages.warn(
                f"Nova disabled {name} by itself, and will enable it when its hypervisor answers again; "
                "to prevent that, give it another reason with `openstack compute service set`"
            )


def _check_credentials(api: ComputeApi, databases: NovaDatabases, nova: NovaSettings) -> None:
    """Raise InvalidInput if the credentials are refused or are for another cloud."""
    services = api.services()
    uuids_in_database = {host.service_uuid for host in read_compute_hosts(databases, nova.service_down_time).values()}
    if uuids_in_database and uuids_in_database.isdisjoint(service.uuid for service in services.values()):
        raise InvalidInput("the OpenStack credentials are for another cloud or region than the one in nova.conf")


def _disable(api: ComputeApi, hosts: Collection[str], reason: str) -> None:
    # Read the services again. If somebody disabled a host during planning, their reason must not be overwritten.
    services = api.services()
    if unlisted_hosts := sorted(set(hosts).difference(services)):
        cause = f"Nova's API does not list the compute service of {unlisted_hosts[0]}"
        raise Unreachable(f"{cause}, so its cell may be down")
    to_disable = [host for host in sorted(hosts) if not (services[host].is_disabled and services[host].disabled_reason)]
    with Progress("Disabling hosts", len(to_disable)) as progress:
        for host in to_disable:
            api.disable(services[host], reason)
            progress.advance(1)
    if to_disable:
        undo = "openstack compute service set --enable HOST nova-compute"
        messages.note(f"Disabled {abbreviate(to_disable)}. Undo that with `{undo}`.")


def _names_in(plan: RebalancePlan, settings: Settings) -> ServerNames:
    return read_server_names(settings, [*(move.instance for move in plan.moves), *(row.instance for row in plan.stuck)])


@contextmanager
def _deferred_interrupt() -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether Ctrl-C was pressed. Only a second Ctrl-C raises KeyboardInterrupt."""
    is_interrupted = False

    def note_interrupt(_number: int, _frame: object) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    previous_handler = signal.signal(signal.SIGINT, note_interrupt)
    try:
        yield lambda: is_interrupted
    finally:
        signal.signal(signal.SIGINT, previous_handler)
