"""`config check`."""

from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from shardsched.cli.configuration import configured_shards
from shardsched.cli.views import messages
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import Cell, Screen, Styled, plural, print_json
from shardsched.cli.views.progress import Progress
from shardsched.conf import loading
from shardsched.conf.parsing.problems import Problem
from shardsched.conf.rules import ShardRules, resolve
from shardsched.conf.settings import RuleSettings, Setting, Settings
from shardsched.db.ledger import Ledger
from shardsched.db.migrate import require_current
from shardsched.db.sql.database import Database
from shardsched.model.errors import SchedulerError
from shardsched.model.inventory import DEFAULT_SHARD, SHARD_KEY, Aggregate
from shardsched.router.status import warnings
from shardsched.shards.plugin_check import fault_in


class _Stored(NamedTuple):
    """`survey` is None when the database could not be read, and then `state` says why."""

    where: str
    state: str
    survey: warnings.Survey | None


def check(args: Namespace) -> int:
    loaded, problems = loading.check(args.config_files, args.config_dirs)
    if loaded is None:
        _report(args, problems)
        return Exit.BAD_INPUT
    settings = loaded.settings
    with Progress("Reading the database"):
        stored = _read_database(settings)
    shards = configured_shards(settings)
    aggregates = stored.survey.aggregates if stored.survey else ()
    if settings.nova:
        from shardsched.adapters.nova.check.setup import problems_of

        problems += problems_of(settings.nova)
    if stored.survey:
        found = warnings.find(stored.survey, settings)
        in_fleet = {DEFAULT_SHARD} | {aggregate.metadata[SHARD_KEY] for aggregate in aggregates}
        unused = shards - in_fleet - {mistake.subject for mistake in found if mistake.kind == "empty_shard"}
        problems += [_warning(f"no aggregate names the shard {name}, so it has no hosts") for name in sorted(unused)]
        problems += [_warning(mistake.message) for mistake in found]
        shards |= in_fleet
    resolved = {shard: resolve(settings.rules, shard, aggregates) for shard in sorted(shards)}
    problems += _unbuildable(settings.rules, list(resolved), aggregates)
    if args.format == "json":
        print_json({"shard": shard, "settings": rules.settings} for shard, rules in resolved.items())
        print_json({"profile": name, "settings": own} for name, own in settings.rules.profiles.items())
        if stored.survey is None:
            messages.warn(stored.state)
    else:
        _draw(loaded, stored, resolved)
    _report(args, problems)
    return Exit.BAD_INPUT if any(problem.is_error for problem in problems) else Exit.DONE


def _unbuildable(rules: RuleSettings, shards: Sequence[str], aggregates: Sequence[Aggregate]) -> Iterator[Problem]:
    """Build the plugins as a worker would. A profile that works in some shards may be meant for those alone."""
    for profile in (None, *rules.profiles):
        failures: dict[str, list[str]] = {}
        for shard in shards:
            if fault := fault_in(rules, shard, aggregates, profile):
                failures.setdefault(fault, []).append(shard)
        is_error = profile is None or sum(map(len, failures.values())) == len(shards)
        for message, where in failures.items():
            subject = f"shard {', '.join(where)}" + (f" with the profile {profile}" if profile else "")
            yield Problem(subject, None, message, is_error=is_error)


def _read_database(settings: Settings) -> _Stored:
    """A check must change nothing, so this neither creates nor upgrades a schema, as opening the ledger can."""
    database = Database(settings.database.url)
    try:
        if database.backend == "sqlite" and not Path(database.where).exists():
            return _Stored(database.where, "the database is not created yet, so there is no conf: metadata", None)
        if database.backend != "sqlite":
            require_current(database)
        ledger = Ledger(database, mirrored=settings.nova is not None)
        if ledger.mirrored and ledger.mirror.status().age is None:
            return _Stored(database.where, "the mirror is empty until `nova check` or `serve` has run", None)
        return _Stored(database.where, "", warnings.Survey.of(ledger, settings))
    except SchedulerError as failure:
        return _Stored(database.where, f"conf: metadata is not shown: {failure}", None)
    finally:
        database.close()


def _warning(message: str) -> Problem:
    return Problem("database", None, message, is_error=False)


def _report(args: Namespace, problems: list[Problem]) -> None:
    if args.format == "json":
        print_json(
            {"severity": each.severity, "file": each.file, "line": each.line, "message": each.message}
            for each in problems
        )
        return
    screen = Screen()
    for problem in problems:
        screen.line(Styled(problem.severity, "red" if problem.is_error else "yellow"), f": {problem}")
    errors = sum(problem.is_error for problem in problems)
    screen.line(f"{plural(errors, 'error')}, {plural(len(problems) - errors, 'warning')}.")


def _draw(loaded: loading.Loaded, stored: _Stored, resolved: Mapping[str, ShardRules]) -> None:
    screen, settings = Screen(), loaded.settings
    broker = f"configured, topic {settings.router.topic}" if settings.transport_url else "none; commands run in process"
    for title, text in (
        ("Files", ", ".join(loaded.files) or "none; all settings are defaults"),
        ("Broker", broker),
        ("Database", f"{stored.where} ({stored.state})" if stored.state else stored.where),
    ):
        screen.line(Styled(f"{title:<10}", "bold"), text)
    screen.line()
    routes = [
        [
            route.name,
            ", ".join(route.shards) + (f" (profile {route.profile})" if route.profile else ""),
            ", ".join(route.fallback) or "-",
            "; ".join(f"{key} = {', '.join(values)}" for key, values in route.match.items()) or "every request",
        ]
        for route in settings.router.routes
    ]
    screen.table(["ROUTE", "SHARD", "FALLBACK", "MATCHES"], [*routes, ["-", DEFAULT_SHARD, "-", "any other request"]])
    screen.line()
    _draw_settings(screen, "Every shard", settings.rules.base)
    for shard, rules in resolved.items():
        own = {name: setting for name, setting in rules.settings.items() if setting != settings.rules.base.get(name)}
        _draw_settings(screen, f"Shard {shard}", own)
    for name, overrides in settings.rules.profiles.items():
        _draw_settings(screen, f"Profile {name}", overrides)


def _draw_settings(screen: Screen, title: str, settings: Mapping[str, Setting]) -> None:
    screen.line(Styled(title, "bold"), "" if settings else ": no settings of its own")
    rows: list[list[Cell]] = []
    for name, setting in sorted(settings.items()):
        first, *rest = _lines(setting.value)
        rows.append([name, first, setting.source])
        rows.extend(["", line, ""] for line in rest)
    if rows:
        screen.table(["OPTION", "VALUE", "SOURCE"], rows, indent=2)
    screen.line()


def _lines(value: object) -> list[str]:
    if isinstance(value, tuple):
        return [str(item) for item in value] or ["(empty)"]
    if isinstance(value, bool):
        return [str(value).lower()]
    return ["(unset)" if value is None else str(value)]
