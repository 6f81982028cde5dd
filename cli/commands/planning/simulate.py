"""`simulate`."""

import math
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

import msgspec

from shardsched.cli.commands.planning.current_fleet import open_current_fleet, require_between
from shardsched.cli.configuration import load_configuration
from shardsched.cli.files.inventory.reader import read_checked_inventory
from shardsched.cli.files.traces import TraceFile, read_trace
from shardsched.cli.views import messages
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import Heading, Screen, plural, print_json
from shardsched.cli.views.progress import Progress
from shardsched.conf import loading
from shardsched.conf.settings import Settings
from shardsched.model import limits
from shardsched.model.errors import InvalidInput
from shardsched.model.images import images_of
from shardsched.model.inventory import Host, Inventory, Resource
from shardsched.planning.sandbox import Snapshot, snapshot_from
from shardsched.planning.simulation import report, simulator
from shardsched.planning.simulation.comparison import parts_of, rows_of
from shardsched.planning.simulation.results import Outcome
from shardsched.planning.simulation.simulator import Conditions
from shardsched.planning.simulation.trace import LONGEST_SECONDS, Trace

_PLAIN_HOST = {"VCPU": Resource(48), "MEMORY_MB": Resource(192 * 1024)}


def simulate(args: Namespace) -> int:
    settings = load_configuration(args).settings
    conditions = _conditions(args)
    configurations = {"current": settings} | dict(_compared(args))
    if args.report and (Path(args.report).is_dir() or not Path(args.report).parent.is_dir()):
        raise InvalidInput(f"--report: {args.report} is not a file in a folder that exists")
    with Progress.reading(args.trace):
        file = read_trace(args.trace, args.seed)
    trace = file.trace.without_departures() if args.fill else file.trace
    outcomes = []
    with ExitStack() as parts:
        with Progress("Copying the fleet"):
            snapshot = _fleet(args, settings, file, parts)
        started = time.monotonic()
        for name, each in configurations.items():
            doing = f"Simulating {messages.escape_unprintable(name)}"
            with Progress(doing, len(trace.events)) as progress, snapshot.sandbox(each, args.seed) as sandbox:
                if not sandbox.ledger.hosts(limit=1).items:
                    raise InvalidInput("the fleet has no hosts; load some, or pass --inventory FILE or --hosts N")
                outcomes.append(simulator.simulate(sandbox, name, trace, conditions, progress.advance))
        seconds = time.monotonic() - started
    setting = _in_words(trace, conditions, outcomes[0])
    if args.report:
        Path(args.report).write_text(report.render(trace, outcomes, setting), "utf-8")
    _warn_of_unknown_images(trace, outcomes[0])
    if args.format == "json":
        print_json(map(_as_json, outcomes))
    else:
        _draw(trace, setting, outcomes)
    decisions = sum(outcome.decisions for outcome in outcomes)
    messages.note(f"{plural(decisions, 'decision')} in {seconds:,.1f} s: {decisions / seconds:,.0f} a second.")
    if args.report:
        messages.note(f"The report is in {args.report}.")
    return Exit.DONE


def _warn_of_unknown_images(trace: Trace, outcome: Outcome) -> None:
    if outcome.whole.waits and not outcome.whole.startups and any(images_of(it.request) for it in trace.arrivals):
        messages.warn("the simulated fleet lists none of the trace's images, so there are no start-up times")


def _conditions(args: Namespace) -> Conditions:
    require_between("--patience", args.patience, 0, LONGEST_SECONDS)
    require_between("--step", args.step or None, 0.001, LONGEST_SECONDS)
    require_between("--registry-mbps", args.registry_mbps, 0.001, 1e9)
    require_between("--hosts", args.hosts, 1, limits.HOSTS)
    return Conditions(args.seed, args.patience, args.registry_mbps or math.inf, args.step)


def _compared(args: Namespace) -> Iterator[tuple[str, Settings]]:
    """Each is named after its file, by the whole path if the last part would not tell it apart."""
    stems = ["current", *(Path(path).stem for path in args.compare)]
    known = set(loading.load(args.config_files, args.config_dirs).warnings)
    for path, stem in zip(args.compare, stems[1:], strict=True):
        loaded = loading.load(args.config_files, args.config_dirs, last=[path])
        for warning in loaded.warnings:
            if warning not in known:
                messages.warn(warning)
        yield (stem if stems.count(stem) == 1 else str(Path(path).absolute())), loaded.settings


def _fleet(args: Namespace, settings: Settings, file: TraceFile, parts: ExitStack) -> Snapshot:
    made: AbstractContextManager[Snapshot]
    if args.inventory:
        listed = read_checked_inventory(args.inventory, settings)
        try:
            return parts.enter_context(snapshot_from(listed.inventory, listed.memberships))
        except InvalidInput as fault:
            raise listed.locate(fault) from None
    if args.hosts:
        made = snapshot_from(Inventory(tuple(Host(f"host-{number}", _PLAIN_HOST) for number in range(args.hosts))))
    elif file.hosts:
        made = snapshot_from(file.hosts())
    else:
        return parts.enter_context(open_current_fleet(settings)).snapshot
    return parts.enter_context(made)


def _in_words(trace: Trace, conditions: Conditions, outcome: Outcome) -> str:
    words = f"{plural(len(trace.arrivals), 'request')} arriving over {outcome.times[-1]:,.0f} s"
    words += f" on {plural(outcome.whole.hosts, 'host')}, with seed {conditions.seed}"
    if conditions.patience:
        words += f"; a refused request waits up to {conditions.patience:,g} s"
    if conditions.registry_mbps < math.inf:
        words += f"; the registry gives {conditions.registry_mbps:,g} Mbit/s"
    return words + "."


def _as_json(outcome: Outcome) -> dict[str, object]:
    shards = {shard: record.figures() for shard, record in outcome.shards.items()}
    whole = msgspec.structs.asdict(outcome.whole.figures())
    return {"configuration": outcome.configuration, "decisions": outcome.decisions, **whole, "shards": shards}


def _draw(trace: Trace, setting: str, outcomes: Sequence[Outcome]) -> None:
    screen = Screen()
    screen.line(f"{trace.name}: {setting}")
    for part in parts_of(outcomes):
        screen.line()
        title = f"SHARD {part.shard}" if part.shard else "THE WHOLE FLEET"
        screen.table([title, *(Heading(outcome.configuration, "right") for outcome in outcomes)], rows_of(part))
    if trace.credit:
        screen.line()
        screen.line(f"The trace: {trace.credit}.")
