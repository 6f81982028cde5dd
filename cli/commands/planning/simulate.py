"""The `simulate` command, which replays a trace of requests under one or more configurations."""

import math
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import msgspec

from shardsched.cli.commands.planning.current_fleet import (
    open_current_fleet,
    require_between,
    warn_of_out_of_tree_classes,
)
from shardsched.cli.configuration import load_configuration, load_configuration_quietly
from shardsched.cli.files.inventory.reader import read_checked_inventory
from shardsched.cli.files.traces import TraceFile, read_trace
from shardsched.cli.views import messages
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import RightAligned, Screen, plural, print_json
from shardsched.cli.views.progress import Progress
from shardsched.conf.settings import Settings
from shardsched.model import limits
from shardsched.model.errors import InvalidInput
from shardsched.model.hosts.images import images_of
from shardsched.model.hosts.inventory import Host, Inventory
from shardsched.model.resources import Resource
from shardsched.planning.sandbox import LedgerSnapshot, snapshot_from
from shardsched.planning.simulation import report
from shardsched.planning.simulation.comparison import rows_of, sections_of
from shardsched.planning.simulation.results import SimulationResult
from shardsched.planning.simulation.simulator import Simulation, SimulationOptions
from shardsched.planning.simulation.trace import MAX_SECONDS, Trace

_DEFAULT_HOST_RESOURCES = {"VCPU": Resource(48), "MEMORY_MB": Resource(192 * 1024)}


def simulate(args: Namespace) -> int:
    settings = load_configuration(args).settings
    options = _simulation_options(args)
    configurations = {"current": settings} | dict(_settings_to_compare(args))
    if args.report and (Path(args.report).is_dir() or not Path(args.report).parent.is_dir()):
        raise InvalidInput(f"--report: {args.report} is not a file in an existing directory")
    with Progress.for_file(args.trace):
        trace_file = read_trace(args.trace, args.seed)
    trace = trace_file.trace.without_departures() if args.fill else trace_file.trace
    outcomes = []
    with ExitStack() as stack:
        with Progress("Copying the fleet"):
            snapshot = _open_snapshot(args, settings, trace_file, stack)
        started_at = time.monotonic()
        for name, variant in configurations.items():
            title = f"Simulating {messages.escape_unprintable(name)}"
            with Progress(title, len(trace.events)) as progress, snapshot.sandbox(variant, args.seed) as sandbox:
                if not sandbox.ledger.hosts(limit=1).items:
                    raise InvalidInput("the fleet has no hosts; load some, or pass --inventory FILE or --hosts N")
                # Discard the hosts' measured load. Each placement adds an estimate to that load, and only the host's
                # next measurement removes the estimate. A simulation measures nothing, so estimates would pile up.
                sandbox.ledger.loads.forget_all()
                outcomes.append(Simulation(sandbox, trace, options).run(name, progress.advance))
        seconds = time.monotonic() - started_at
    description = _describe(trace, options, outcomes[0])
    if args.report:
        Path(args.report).write_text(report.render(trace, outcomes, description), "utf-8")
    totals = outcomes[0].all_shards
    has_placements = bool(totals.waits)  # Each placed request has a waiting time.
    if has_placements and not totals.startups and any(images_of(arrival.request) for arrival in trace.arrivals):
        messages.warn("the simulated fleet lists none of the trace's images, so there are no start-up times")
    if args.format == "json":
        print_json(map(_as_json, outcomes))
    else:
        _draw(trace, description, outcomes)
    decisions = sum(outcome.decisions for outcome in outcomes)
    messages.note(f"{plural(decisions, 'decision')} in {seconds:,.1f} s: {decisions / seconds:,.0f} per second.")
    if args.report:
        messages.note(f"The report is in {args.report}.")
    return Exit.DONE


def _simulation_options(args: Namespace) -> SimulationOptions:
    require_between("--patience", args.patience, 0, MAX_SECONDS)
    require_between("--step", args.step or None, 0.001, MAX_SECONDS)
    require_between("--registry-mbps", args.registry_mbps, 0.001, 1e9)
    require_between("--hosts", args.hosts, 1, limits.HOSTS)
    return SimulationOptions(args.seed, args.patience, args.registry_mbps or math.inf, args.step)


def _settings_to_compare(args: Namespace) -> Iterator[tuple[str, Settings]]:
    """Yield a name and the settings for each --compare file.

    The name is the file's stem if that stem is unique. Otherwise it is the file's path.
    """
    stems = ["current", *(Path(path).stem for path in args.compare)]
    base_warnings = set(load_configuration_quietly(args).warnings)
    for path, stem in zip(args.compare, stems[1:], strict=True):
        loaded = load_configuration_quietly(args, override_files=[path])
        for warning in loaded.warnings:
            if warning not in base_warnings:
                messages.warn(warning)
        unique_name = stem if stems.count(stem) == 1 else str(Path(path).absolute())
        yield unique_name, loaded.settings


def _open_snapshot(args: Namespace, settings: Settings, trace_file: TraceFile, stack: ExitStack) -> LedgerSnapshot:
    """Return the starting fleet. It comes from --inventory, --hosts or the trace, or else it is the current fleet."""
    if args.inventory or args.hosts or trace_file.read_hosts:
        warn_of_out_of_tree_classes(settings)
    if args.inventory:
        inventory_file = read_checked_inventory(args.inventory, settings)
        try:
            return stack.enter_context(snapshot_from(inventory_file.inventory, inventory_file.memberships))
        except InvalidInput as error:
            raise inventory_file.locate_error(error) from None
    if args.hosts:
        hosts = tuple(Host(f"host-{number}", _DEFAULT_HOST_RESOURCES) for number in range(args.hosts))
        return stack.enter_context(snapshot_from(Inventory(hosts)))
    if trace_file.read_hosts:
        return stack.enter_context(snapshot_from(trace_file.read_hosts()))
    return stack.enter_context(open_current_fleet(settings)).snapshot


def _describe(trace: Trace, options: SimulationOptions, outcome: SimulationResult) -> str:
    text = f"{plural(len(trace.arrivals), 'request')} arriving over {outcome.times[-1]:,.0f} s"
    text += f" on {plural(outcome.all_shards.hosts, 'host')}, with seed {options.seed}"
    if options.max_wait:
        text += f"; a refused request waits up to {options.max_wait:,g} s"
    if options.registry_mbps < math.inf:
        text += f"; the registry bandwidth is {options.registry_mbps:,g} Mbit/s"
    return text + "."


def _as_json(outcome: SimulationResult) -> dict[str, object]:
    shards = {shard: record.figures() for shard, record in outcome.shards.items()}
    totals = msgspec.structs.asdict(outcome.all_shards.figures())
    return {"configuration": outcome.configuration, "decisions": outcome.decisions, **totals, "shards": shards}


def _draw(trace: Trace, description: str, outcomes: Sequence[SimulationResult]) -> None:
    screen = Screen()
    screen.line(f"{trace.name}: {description}")
    for section in sections_of(outcomes):
        screen.line()
        title = f"SHARD {section.shard}" if section.shard else "THE WHOLE FLEET"
        screen.table([title, *(RightAligned(outcome.configuration) for outcome in outcomes)], rows_of(section))
    if trace.credit:
        screen.line()
        screen.line(f"The trace: {trace.credit}.")
