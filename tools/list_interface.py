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
from shardsched.model.reports import listings
from shardsched.planning.capacity import fleet_plan, remaining
from shardsched.planning.failover.check import Failover
from shardsched.planning.rebalance import planner
from shardsched.planning.simulation import results, startup_fit
from shardsched.router.endpoint import Endpoint

_DATA = (
    *(api.Request, api.Inventory, api.Placed, api.Refused, api.Failed, api.Explanation, api.Account, api.Ticket),
    *(listings.Allocation, listings.HostRow, listings.HostCpus, listings.Released, listings.Removed, listings.Reported),
    *(
        remaining.Capacity,
        Failover,
        fleet_plan.FleetPlan,
        results.Figures,
        planner.Stuck,
        startup_fit.StartupParameters,
        startup_fit.EstimateErrors,
    ),
)
# These classes' names are not public, but the page keeps the headings under which their fields were released.
_HEADINGS = {
    "RemovableHost": "Spare",
    "DurationSummary": "Times",
    "StartupParameters": "Fitted",
    "EstimateErrors": "Errors",
}
_COMMON_FLAGS = {"--help", "--config-file", "--config-dir", "--as-nova-scheduler"}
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
    flags = [flag for action in parser._actions for flag in action.option_strings if flag not in _COMMON_FLAGS]
    if parser.get_default("run"):
        yield _line(parser.prog.partition(" ")[2], (flag for flag in flags if flag != "-h"))
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for inner in action.choices.values():
                yield from _commands(inner)


def _methods(owner: type, skipped: int) -> Iterator[str]:
    for name, method in inspect.getmembers(owner, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            listed = list(inspect.signature(method).parameters.values())[skipped:]
            yield f"{name}{inspect.Signature([each.replace(annotation=each.empty) for each in listed])}"


def _structs(kind: object, found: dict[str, list[str]]) -> None:
    if isinstance(kind, msgspec.inspect.StructType):
        hidden = {"Request": INTERNAL_FIELDS, "Placement": ("nodes",)}.get(kind.cls.__name__, ())
        fields = [field for field in kind.fields if field.name not in hidden]
        found[kind.cls.__name__] = [*filter(None, [kind.tag_field]), *(field.encode_name for field in fields)]
        inner: list[object] = [field.type for field in fields]
    else:
        inner = [*getattr(kind, "types", ()), getattr(kind, "item_type", None), getattr(kind, "value_type", None)]
    for each in filter(None, inner):
        _structs(each, found)


def _data() -> Iterator[str]:
    found: dict[str, list[str]] = {}
    for kind in msgspec.inspect.multi_type_info(_DATA):
        _structs(kind, found)
    yield from (_line(_HEADINGS.get(name, name), fields) for name, fields in found.items())
    yield _line("Page", listings.Page.__struct_fields__)
    yield _line("error", api.ErrorCode)
    yield _line("a ticket's status", api.TicketStatus)


def _members(kind: type) -> Iterator[str]:
    """Yield the class's public members that still exist, with the parameters of each method."""
    assigned = getattr(getattr(vars(kind).get("__init__"), "__code__", None), "co_names", ())
    public = _PUBLIC_MEMBERS.get(kind.__name__)
    declared = {*(dir(kind) if public else vars(kind)), *vars(kind).get("__annotations__", ())}
    for name in sorted(declared.union(assigned).intersection(public.split()) if public else declared):
        if inspect.isfunction(member := inspect.getattr_static(kind, name, None)) and not name.startswith("_"):
            yield f"{name}({','.join(list(inspect.signature(member).parameters)[1:])})"
        elif not name.startswith("_"):
            yield name


def _plugin_classes() -> Iterator[str]:
    named = [getattr(module, name) for module in (engine, router) for name in module.__all__]
    kinds: list[type] = [api.Option, *(each for each in named if isinstance(each, type))]
    for kind in kinds:
        yield _line(kind.__name__, _members(kind))


def lists() -> dict[str, Iterable[str]]:
    groups = (plugins.FILTERS, plugins.WEIGHERS, plugins.PLUGINS, plugins.MATCHERS, plugins.DRIVERS)
    modules = [f"shardsched.{name}" for name in ("api", "engine", "router")]
    return {
        "Commands": _commands(parse([]).parser),
        "RPC methods": (line for line in _methods(Endpoint, 2) if not line.startswith("__init__")),
        "Data": _data(),
        "Options": (_line(f"[{name}]", sorted(opt.dest for opt in opts)) for name, opts in registry.list_opts()),
        "Plugins": (_line(group, sorted(plugins.installed(group).classes)) for group in groups),
        "Python names": (_line(name, importlib.import_module(name).__all__) for name in modules),
        "What plugins use": _plugin_classes(),
        "Client": _methods(api.Client, 1),
    }


if __name__ == "__main__":
    for title, lines in lists().items():
        print(f"\n## {title}\n\n```text", *lines, "```", sep="\n")
