"""The `startup fit` command, which fits the model of instances' start-up times to measured starts.

Each class of hosts gets its own parameters. A start is warm if the host already had the image, and cold if the host had
to pull the image.
"""

import functools
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence

from shardsched.cli.configuration import load_configuration
from shardsched.cli.files.inventory.reader import read_inventory
from shardsched.cli.files.inventory.writer import to_yaml
from shardsched.cli.files.measured_starts import read_measured_starts
from shardsched.cli.views import messages
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import RightAligned, Screen, abbreviate, plural, print_bytes, print_json
from shardsched.cli.wiring import open_ledger
from shardsched.engine.table.startup_time import startup_parameter
from shardsched.model.errors import quoted
from shardsched.model.hosts.images import BANDWIDTH, BASE_SECONDS, UNPACK_RATE
from shardsched.model.hosts.inventory import Inventory
from shardsched.planning.simulation import startup_fit
from shardsched.planning.simulation.startup_fit import EstimateErrors, MeasuredStart, StartupParameters

_COLUMNS = ("HOSTS", "WARM", "COLD", "BASE S", "SPREAD", "UNPACK MB/S", "USUAL MBPS", "SPREAD", "COLD ERROR")


def fit(args: Namespace) -> int:
    settings = load_configuration(args).settings

    @functools.cache
    def load_inventory() -> Inventory:
        if args.inventory:
            return read_inventory(args.inventory).inventory
        with open_ledger(settings) as ledger:
            return ledger.dump()

    starts = [start for path in args.files for start in read_measured_starts(path, load_inventory)]
    check_starts = [start for path in args.check_files for start in read_measured_starts(path, load_inventory)]
    _warn_of_hosts_in_several_classes(starts)
    options = {name: setting.value for name, setting in settings.rules.base.items()}
    # If a class's measured starts are not enough to determine a parameter, that parameter keeps its configured value.
    defaults = StartupParameters(
        host_class="",
        hosts=(),
        warm_starts=0,
        cold_starts=0,
        base_seconds=startup_parameter({}, BASE_SECONDS, options),
        unpack_mb_per_second=startup_parameter({}, UNPACK_RATE, options),
        bandwidth_mbps=startup_parameter({}, BANDWIDTH, options),
    )
    fitted = startup_fit.fit(starts, defaults)
    if unfitted_classes := {start.host_class for start in check_starts} - {params.host_class for params in fitted}:
        messages.warn(f"these classes were not fitted, so they are not checked: {', '.join(sorted(unfitted_classes))}")
    if fast_classes := [params.host_class for params in fitted if params.is_faster_than_link]:
        warning = f"the hosts of {abbreviate(fast_classes)} started faster than the link allows"
        messages.warn(f"{warning}; check the bandwidths and the image sizes")
    errors = startup_fit.estimate_errors(fitted, check_starts or starts)
    summary = _summary(errors, is_from_check_files=bool(check_starts))
    if args.format == "json":
        print_json([{"classes": fitted, "checked" if check_starts else "fitted": errors}])
    elif args.format == "yaml":
        print_bytes([to_yaml(Inventory(aggregates=tuple(params.as_aggregate() for params in fitted))).encode()])
        messages.note(summary)
    else:
        _draw(fitted, [startup_fit.estimate_errors([params], check_starts or starts) for params in fitted])
        Screen().line(summary, " To use the classes, load the output of --format yaml.")
    return Exit.DONE


def _warn_of_hosts_in_several_classes(starts: Sequence[MeasuredStart]) -> None:
    """Warn if a host's starts name several classes.

    The usual cause is a misspelt class name. The starts with that name are then fitted as a separate class.
    """
    classes_by_host: defaultdict[str, set[str]] = defaultdict(set)
    for start in starts:
        classes_by_host[start.host].add(start.host_class)
    if hosts := [host for host, classes in classes_by_host.items() if len(classes) > 1]:
        example = abbreviate([quoted(name) for name in sorted(classes_by_host[hosts[0]])])
        messages.warn(f"the column `class` differs between the starts of {abbreviate(hosts)}; {hosts[0]} has {example}")


def _draw(fitted: Sequence[StartupParameters], errors: Sequence[EstimateErrors]) -> None:
    def row(params: StartupParameters, error: EstimateErrors) -> list[str | int]:
        warm_figures = (params.base_seconds, params.base_spread)
        cold_figures = (params.unpack_mb_per_second, params.bandwidth_mbps, params.pull_spread)
        warm = [f"{figure:g}" if params.warm_starts else "-" for figure in warm_figures]
        cold = [f"{figure:g}" if params.cold_starts else "-" for figure in cold_figures]
        cold_error = "-" if error.cold_error is None else f"{error.cold_error:.1%}"
        return [params.host_class, len(params.hosts), params.warm_starts, params.cold_starts, *warm, *cold, cold_error]

    Screen().table(["CLASS", *map(RightAligned, _COLUMNS)], map(row, fitted, errors))


def _summary(errors: EstimateErrors, *, is_from_check_files: bool) -> str:
    """Describe how far the model's estimates are from the measured start-up times."""
    cold = ("cold start", errors.cold_starts, errors.cold_error)
    warm = ("warm start", errors.warm_starts, errors.warm_error)
    parts = [f"{error:.1%} over {plural(number, kind)}" for kind, number, error in (cold, warm) if error is not None]
    qualifier = "given with --check" if is_from_check_files else "used for the fit"
    return f"Median error on the starts {qualifier}: {', '.join(parts) or 'none to check'}."
