"""Print the lists of docs/interface.md from the installed package. A test compares that page with this output."""

import argparse
import importlib
import inspect
import textwrap
from collections.abc import Iterable, Iterator

import msgspec.inspect

from shardsched import api, engine, router
from shardsched.api.validation.coerce import INTERNAL_FIELDS
from shardsched.cli.parser.commands import parse
from shardsched.conf.opts import registry
from shardsched.model import plugins
from shardsched.model.reports import call_results
from shardsched.planning.capacity import fleet_plan, remaining
from shardsched.planning.failover.check import Failover
from shardsched.planning.rebalance import planner
from shardsched.planning.simulation import results, startup_fit
from shardsched.router.endpoint import Endpoint

# The "Data" list has the fields of these types, and of every type that they contain.
_DATA_TYPES = (
    *(api.Request, api.Inventory, api.Placed, api.Refused, api.Failed, api.Explanation, api.Account, api.Ticket),
    *(
        call_results.Allocation,
        call_results.HostRow,
        call_results.HostCpus,
        call_results.Released,
        call_results.Removed,
        call_results.Reported,
    ),
    *(
        remaining.RemainingCapacity,
        Failover,
        fleet_plan.FleetPlan,
        results.SimulationFigures,
        planner.StuckInstance,
        startup_fit.StartupParameters,
        startup_fit.EstimateErrors,
    ),
)
# These classes have been renamed. The page still lists their fields under the old names, as it did at release.
_HEADINGS = {
    "HistoryRecord": "Account",
    "WeigherShare": "Share",
    "ShardVisit": "Visit",
    "HostChoice": "Choice",
    "HostAddition": "Addition",
    "StuckInstance": "Stuck",
    "SimulationFigures": "Figures",
    "RemainingCapacity": "Capacity",
    "RemovableHost": "Spare",
    "DurationSummary": "Times",
    "StartupParameters": "Fitted",
    "EstimateErrors": "Errors",
}
_COMMON_FLAGS = {"--help", "-h", "--format", "-f", "--config-file", "--config-dir", "--as-nova-scheduler"}
# Only the listed members of these classes are public. All members of the other classes are public.
_PUBLIC_MEMBERS = {
    "Filter": "passes reads_use reason",
    "HostTable": "by_metadata column free instances members nodes where where_metadata",
    "Node": "aggregates architecture attributes enabled host id labels metadata name resources taints traits",
    "Occupant": "frees priority",
    "Plugin": "applies metrics name options settings",
    "Rules": "options profile",
    "Vacancy": "allows fits_without hosts occupants request rows shortfall",
    "Weigher": "multiplier multiplier_option weigh",
}


def _line(name: str, words: Iterable[str]) -> str:
    return textwrap.fill(
        f"{name}: {' '.join(words)}".rstrip(": "), 120, subsequent_indent="    ", break_on_hyphens=False
    )


def _commands(parser: argparse.ArgumentParser) -> Iterator[str]:
    flags = [flag for action in parser._actions for flag in action.option_strings]
    if parser.get_default("run"):
        note = [] if {"--format", "-f"} <= set(flags) else ["(no --format)"]
        yield _line(parser.prog.partition(" ")[2], [*(flag for flag in flags if flag not in _COMMON_FLAGS), *note])
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for subparser in action.choices.values():
                yield from _commands(subparser)


def _methods(cls: type, *, skip_parameters: int) -> Iterator[str]:
    """Yield each public method's signature, without its annotations and its first `skip_parameters` parameters."""
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            parameters = list(inspect.signature(method).parameters.values())[skip_parameters:]
            yield f"{name}{inspect.Signature([each.replace(annotation=each.empty) for each in parameters])}"


def _collect_fields(kind: object, fields_by_struct: dict[str, list[str]]) -> None:
    """Add the public JSON field names of the type `kind`, and of every type inside it, to `fields_by_struct`."""
    if isinstance(kind, msgspec.inspect.StructType):
        hidden_names = {"Request": INTERNAL_FIELDS, "Placement": ("nodes",)}.get(kind.cls.__name__, ())
        fields = [field for field in kind.fields if field.name not in hidden_names]
        tag_fields = [kind.tag_field] if kind.tag_field else []
        fields_by_struct[kind.cls.__name__] = [*tag_fields, *(field.encode_name for field in fields)]
        inner_types: list[object] = [field.type for field in fields]
    else:
        inner_types = [*getattr(kind, "types", ()), getattr(kind, "item_type", None), getattr(kind, "value_type", None)]
    for inner_type in filter(None, inner_types):
        _collect_fields(inner_type, fields_by_struct)


def _data() -> Iterator[str]:
    fields_by_struct: dict[str, list[str]] = {}
    for kind in msgspec.inspect.multi_type_info(_DATA_TYPES):
        _collect_fields(kind, fields_by_struct)
    yield from (_line(_HEADINGS.get(name, name), fields) for name, fields in fields_by_struct.items())
    yield _line("Page", call_results.Page.__struct_fields__)
    yield _line("error", api.ErrorCode)
    yield _line("a ticket's status", api.TicketStatus)


def _members(kind: type) -> Iterator[str]:
    """Yield the class's public members that still exist, with the parameters of each method."""
    names = set(vars(kind)) | set(vars(kind).get("__annotations__", ()))
    if public_names := _PUBLIC_MEMBERS.get(kind.__name__):
        # A listed member may also be inherited, or be an attribute that only the code of `__init__` mentions.
        init_code = getattr(vars(kind).get("__init__"), "__code__", None)
        names = names.union(dir(kind), getattr(init_code, "co_names", ())).intersection(public_names.split())
    for name in sorted(names):
        if inspect.isfunction(member := inspect.getattr_static(kind, name, None)) and not name.startswith("_"):
            yield f"{name}({','.join(list(inspect.signature(member).parameters)[1:])})"
        elif not name.startswith("_"):
            yield name


def _plugin_classes() -> Iterator[str]:
    exports = [getattr(module, name) for module in (engine, router) for name in module.__all__]
    kinds: list[type] = [api.Option, *(export for export in exports if isinstance(export, type))]
    for kind in kinds:
        yield _line(kind.__name__, _members(kind))


def lists() -> dict[str, Iterable[str]]:
    groups = (plugins.FILTERS, plugins.WEIGHERS, plugins.PLUGINS, plugins.MATCHERS, plugins.DRIVERS)
    modules = [f"shardsched.{name}" for name in ("api", "engine", "router")]
    rpc_methods = _methods(Endpoint, skip_parameters=2)  # A caller passes neither `self` nor the RPC context.
    return {
        "Commands": _commands(parse([]).parser),
        "RPC methods": (line for line in rpc_methods if not line.startswith("__init__")),
        "Data": _data(),
        "Options": (_line(f"[{name}]", sorted(opt.dest for opt in opts)) for name, opts in registry.list_opts()),
        "Plugins": (_line(group, sorted(plugins.installed(group).classes)) for group in groups),
        "Python names": (_line(name, importlib.import_module(name).__all__) for name in modules),
        "What plugins use": _plugin_classes(),
        "Client": _methods(api.Client, skip_parameters=1),
    }


if __name__ == "__main__":
    for title, lines in lists().items():
        print(f"\n## {title}\n\n```text", *lines, "```", sep="\n")
