"""Prints the result of `config check`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Final

from oslo_config import cfg

from shardsched.cli.views.output import Screen, Styled, TableCell, plural
from shardsched.conf import loading
from shardsched.conf.opts.database import DATABASE_OPTS
from shardsched.conf.opts.registry import get_opts_by_section
from shardsched.conf.parsing.problems import Problem
from shardsched.conf.parsing.values import get_default
from shardsched.conf.rules import ShardRules
from shardsched.conf.settings import Route, RuleOptionValue
from shardsched.model.hosts.inventory import DEFAULT_SHARD
from shardsched.model.out_of_tree import OutOfTreeSettings

# A shard can override the options of these sections, so they are listed with the shards.
_RULE_SECTIONS: Final = ("scheduler", "filter_scheduler")
# These fields of Nova's settings are shown elsewhere, or are not options.
_UNLISTED_NOVA_FIELDS: Final = ("release", "requests", "stock")
# This maps a field of Nova's settings to its option's name, where the two differ.
_NOVA_OPTION_NAMES: Final = {"reports_dir": "log_dir", "pci_aliases": "alias"}
_OptionRow = tuple[str, object, object]  # An option's name, value and default.


def draw_problems(screen: Screen, problems: Sequence[Problem]) -> None:
    for problem in sorted(problems, key=lambda problem: not problem.is_error):
        screen.line(Styled(problem.severity, "red" if problem.is_error else "yellow"), f": {problem}")
    errors = sum(problem.is_error for problem in problems)
    screen.line(f"{plural(errors, 'error')}, {plural(len(problems) - errors, 'warning')}.")


def draw_configuration(
    screen: Screen,
    loaded: loading.LoadedConfig,
    database: str,
    shard_rules: Mapping[str, ShardRules],
    *,
    with_defaults: bool,
) -> None:
    settings = loaded.settings
    broker = f"configured, topic {settings.router.topic}" if settings.transport_url else "none; commands run in process"
    files = ", ".join(loaded.files) or "none; all settings are defaults"
    screen.line()
    for title, text in (("Files", files), ("Broker", broker), ("Database", database)):
        screen.line(Styled(f"{title:<10}", "bold"), text)
    screen.line()
    _draw_routes(screen, settings.router.routes)
    _draw_service_settings(screen, loaded, with_defaults=with_defaults)
    base, defaults = settings.rules.base, loading.default_rules(in_nova_mode=settings.nova is not None).base
    changed_settings = {
        name: setting for name, setting in base.items() if name not in defaults or setting.value != defaults[name].value
    }
    sections = {"Every shard": base if with_defaults else changed_settings}
    for shard, rules in shard_rules.items():
        overrides = {name: setting for name, setting in rules.settings.items() if setting != base.get(name)}
        sections[f"Shard {shard}"] = overrides
    sections |= {f"Profile {name}": profile for name, profile in settings.rules.profiles.items()}
    for title, section in sections.items():
        if section or with_defaults:
            _draw_rule_settings(screen, title, section)
    if not with_defaults:
        screen.line()
        screen.line("The settings that have their default values are left out; --all shows them.")


def _draw_routes(screen: Screen, routes: Sequence[Route]) -> None:
    rows = [
        [
            route.name,
            ", ".join(route.shards) + (f" (profile {route.profile})" if route.profile else ""),
            ", ".join(route.fallback) or "-",
            "; ".join(f"{key} = {', '.join(values)}" for key, values in route.match.items()) or "every request",
        ]
        for route in routes
    ]
    screen.table(["ROUTE", "SHARD", "FALLBACK", "MATCHES"], [*rows, ["-", DEFAULT_SHARD, "-", "any other request"]])


def _draw_service_settings(screen: Screen, loaded: loading.LoadedConfig, *, with_defaults: bool) -> None:
    for title, options in _group_service_options(loaded).items():
        rows = [
            [name, ", ".join(_format_value(value)), ", ".join(_format_value(default))]
            for name, value, default in options
            if with_defaults or value != default
        ]
        if rows:
            screen.line()
            screen.line(Styled(title, "bold"))
            screen.table(["OPTION", "VALUE", "DEFAULT"], sorted(rows), indent=2)


def _group_service_options(loaded: loading.LoadedConfig) -> dict[str, list[_OptionRow]]:
    """Group the options under titles. This covers every section in conf/opts/registry.py except _RULE_SECTIONS."""
    settings = loaded.settings
    groups = {
        f"[{section}]": _list_section(opts, loaded.values.get(section, {}))
        for section, opts in get_opts_by_section().items()
        if section not in _RULE_SECTIONS
    }
    groups["Quotas"] = _list_amounts(settings.router.quotas)
    groups["Runtime classes"] = _list_amounts(settings.router.runtime_classes)
    if (nova := settings.nova) and (out_of_tree := settings.rules.out_of_tree):
        filters = "available_filters", out_of_tree.available_filters, OutOfTreeSettings.available_filters
        groups["Nova"] = [*_list_nova_options(nova), *_list_nova_options(nova.requests), filters]
    return groups


def _list_section(opts: Mapping[str, cfg.Opt], values: Mapping[str, Any]) -> list[_OptionRow]:
    # A section such as [api_database] accepts all options of [database], but its `opts` has only `connection`. The
    # other options are therefore added here if they are in `values`.
    database_opts = {name: opt for name, opt in DATABASE_OPTS.items() if name in values}
    rows: list[_OptionRow] = []
    for name, opt in {**database_opts, **opts}.items():
        default = get_default(opt)
        value = values.get(name, default)
        may_have_password = opt.secret or name == "connection_parameters"
        rows.append((name, "(hidden)" if value and may_have_password else value, default))
    return rows


def _list_nova_options(settings: Any) -> list[_OptionRow]:
    """List the fields that declare a default. A field with `repr=False` is skipped, as it may have a password."""
    return [
        (_NOVA_OPTION_NAMES.get(field.name, field.name), getattr(settings, field.name), field.default)
        for field in dataclasses.fields(settings)
        if field.repr and field.name not in _UNLISTED_NOVA_FIELDS and field.default is not dataclasses.MISSING
    ]


def _list_amounts(sections: Mapping[str, Mapping[str, int]]) -> list[_OptionRow]:
    return [
        (name, tuple(f"{key}:{amount}" for key, amount in amounts.items()), None) for name, amounts in sections.items()
    ]


def _draw_rule_settings(screen: Screen, title: str, settings: Mapping[str, RuleOptionValue]) -> None:
    screen.line()
    screen.line(Styled(title, "bold"), "" if settings else ": no settings of its own")
    rows: list[list[TableCell]] = []
    for name, setting in sorted(settings.items()):
        first_line, *other_lines = _format_value(setting.value)
        rows.append([name, first_line, setting.source])
        rows.extend(["", line, ""] for line in other_lines)
    if rows:
        screen.table(["OPTION", "VALUE", "SOURCE"], rows, indent=2)


def _format_value(value: object) -> list[str]:
    if isinstance(value, tuple):
        return [str(item) for item in value] or ["(empty)"]
    if isinstance(value, bool):
        return [str(value).lower()]
    return ["(unset)" if value is None else str(value) or "(empty)"]
