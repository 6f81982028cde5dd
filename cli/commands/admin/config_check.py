"""The `config check` command, which validates the configuration and shows each shard's effective settings."""

from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from shardsched.cli.configuration import config_sources, configured_shards, log_to_stderr
from shardsched.cli.views import messages
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import Screen, Styled, TableCell, plural, print_json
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
from shardsched.shards.framework_cache import FrameworkCache


class _DatabaseState(NamedTuple):
    location: str
    problem: str  # Why `status` could not be read. Empty if there is a status.
    status: warnings.DeploymentStatus | None = None


def check(args: Namespace) -> int:
    log_to_stderr()
    loaded, problems = loading.check_in_order(config_sources(args), needs_nova=args.as_nova_scheduler)
    if loaded is None:
        _print_problems(args, problems)
        return Exit.BAD_INPUT
    settings = loaded.settings
    with Progress("Reading the database"):
        database_state = _read_database(settings)
    shards = configured_shards(settings)
    aggregates = database_state.status.aggregates if database_state.status else ()
    if settings.transport_url:
        from shardsched.cli.services.checks import find_service_problems

        problems += find_service_problems(loaded)
    if settings.nova:
        from shardsched.adapters.nova.check.setup import check_connections

        problems += check_connections(settings.nova)
    if database_state.status:
        status_warnings = warnings.find(database_state.status, settings)
        shards_in_fleet = {DEFAULT_SHARD} | {aggregate.metadata[SHARD_KEY] for aggregate in aggregates}
        reported_empty = {warning.subject for warning in status_warnings if warning.kind == "empty_shard"}
        unused_shards = sorted(shards - shards_in_fleet - reported_empty)
        texts = [f"no aggregate names the shard {name}, so it has no hosts" for name in unused_shards]
        texts += [warning.message for warning in status_warnings]
        problems += [Problem("database", None, text, is_error=False) for text in texts]
        shards |= shards_in_fleet
    rules_by_shard = {shard: resolve(settings.rules, shard, aggregates) for shard in sorted(shards)}
    problems += _plugin_problems(settings.rules, list(rules_by_shard), aggregates)
    if args.format == "json":
        print_json({"shard": shard, "settings": rules.settings} for shard, rules in rules_by_shard.items())
        print_json({"profile": name, "settings": overrides} for name, overrides in settings.rules.profiles.items())
        if database_state.status is None:
            messages.warn(database_state.problem)
    else:
        _draw_configuration(loaded, database_state, rules_by_shard)
    _print_problems(args, problems)
    return Exit.BAD_INPUT if any(problem.is_error for problem in problems) else Exit.DONE


def _plugin_problems(rules: RuleSettings, shards: Sequence[str], aggregates: Sequence[Aggregate]) -> Iterator[Problem]:
    """Build each shard's plugins as a worker would, and yield the failures."""
    frameworks = FrameworkCache()
    for profile in (None, *rules.profiles):
        failures: dict[str, list[str]] = {}
        for shard in shards:
            if fault := frameworks.find_error(rules, shard, aggregates, profile):
                failures.setdefault(fault, []).append(shard)
        # A profile that fails in only some shards is just a warning, because it may be meant for the other shards.
        is_error = profile is None or sum(map(len, failures.values())) == len(shards)
        for message, failed_shards in failures.items():
            subject = f"shard {', '.join(failed_shards)}" + (f" with the profile {profile}" if profile else "")
            yield Problem(subject, None, message, is_error=is_error)


def _read_database(settings: Settings) -> _DatabaseState:
    """Read the database without changing it. `open_ledger` is not used because it can create or upgrade a schema."""
    database = Database(settings.database.url)
    try:
        if database.backend == "sqlite" and not Path(database.location).exists():
            return _DatabaseState(database.location, "the database does not exist yet, so there is no conf: metadata")
        if database.backend != "sqlite":
            require_current(database)
        ledger = Ledger(database, nova_mode=settings.nova is not None)
        if ledger.nova_mode and ledger.mirror.status().age is None:
            return _DatabaseState(database.location, "the mirror is empty until `nova check` or `serve` has run")
        return _DatabaseState(database.location, "", warnings.DeploymentStatus.of(ledger, settings))
    except SchedulerError as error:
        return _DatabaseState(database.location, f"conf: metadata is not shown: {error}")
    finally:
        database.close()


def _print_problems(args: Namespace, problems: list[Problem]) -> None:
    if args.format == "json":
        fields = ("severity", "file", "line", "message")
        print_json({field: getattr(problem, field) for field in fields} for problem in problems)
        return
    screen = Screen()
    for problem in problems:
        screen.line(Styled(problem.severity, "red" if problem.is_error else "yellow"), f": {problem}")
    errors = sum(problem.is_error for problem in problems)
    screen.line(f"{plural(errors, 'error')}, {plural(len(problems) - errors, 'warning')}.")


def _draw_configuration(loaded: loading.Loaded, state: _DatabaseState, shard_rules: Mapping[str, ShardRules]) -> None:
    screen, settings = Screen(), loaded.settings
    broker = f"configured, topic {settings.router.topic}" if settings.transport_url else "none; commands run in process"
    files = ", ".join(loaded.files) or "none; all settings are defaults"
    database = f"{state.location} ({state.problem})" if state.problem else state.location
    for title, text in (("Files", files), ("Broker", broker), ("Database", database)):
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
    for shard, rules in shard_rules.items():
        overrides = {name: value for name, value in rules.settings.items() if value != settings.rules.base.get(name)}
        _draw_settings(screen, f"Shard {shard}", overrides)
    for name, profile in settings.rules.profiles.items():
        _draw_settings(screen, f"Profile {name}", profile)


def _draw_settings(screen: Screen, title: str, settings: Mapping[str, Setting]) -> None:
    screen.line(Styled(title, "bold"), "" if settings else ": no settings of its own")
    rows: list[list[TableCell]] = []
    for name, setting in sorted(settings.items()):
        first, *rest = _format_value(setting.value)
        rows.append([name, first, setting.source])
        rows.extend(["", line, ""] for line in rest)
    if rows:
        screen.table(["OPTION", "VALUE", "SOURCE"], rows, indent=2)
    screen.line()


def _format_value(value: object) -> list[str]:
    if isinstance(value, tuple):
        return [str(item) for item in value] or ["(empty)"]
    if isinstance(value, bool):
        return [str(value).lower()]
    return ["(unset)" if value is None else str(value)]
