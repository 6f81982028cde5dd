"""The `config check` command, which validates the configuration and shows each shard's effective settings."""

import contextlib
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from shardsched.adapters.nova.check.route_values import read_route_values
from shardsched.cli.configuration import config_sources, configured_shards, log_to_stderr
from shardsched.cli.views import messages
from shardsched.cli.views.configuration import draw_configuration, draw_problems
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import Screen, print_json
from shardsched.cli.views.progress import Progress
from shardsched.conf import loading
from shardsched.conf.parsing.problems import Problem
from shardsched.conf.routing.unmatched_patterns import KnownValues, find_unmatched_values
from shardsched.conf.rules import resolve
from shardsched.conf.settings import RuleSettings, Settings
from shardsched.db.ledger import Ledger
from shardsched.db.migrations.migrate import require_current
from shardsched.db.sql.database import Database
from shardsched.model.errors import SchedulerError, Unreachable
from shardsched.model.hosts.inventory import DEFAULT_SHARD, SHARD_KEY, ZONE_KEY, Aggregate
from shardsched.model.reports.call_results import all_rows
from shardsched.router.status import warnings
from shardsched.shards.state.framework_cache import FrameworkCache


class _DatabaseState(NamedTuple):
    """What the command could read from shardsched's database."""

    location: str
    why_no_status: str  # Why `status` could not be read. Empty if there is a status.
    status: warnings.DeploymentStatus | None = None
    # The zones, resource classes and traits that a route could match. In Nova mode they are read from Nova instead.
    route_values: KnownValues | None = None
    connection_error: str = ""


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
        from shardsched.adapters.nova.check.connections import check_connections

        problems += check_connections(settings.nova)
    if database_state.connection_error:
        # This is not an error, because services wait for their database.
        problems.append(Problem("database", None, database_state.connection_error, is_error=False))
    if database_state.status:
        status_warnings = warnings.find(database_state.status, settings)
        shards_in_fleet = {DEFAULT_SHARD} | {aggregate.metadata[SHARD_KEY] for aggregate in aggregates}
        shards_with_warning = {warning.subject for warning in status_warnings if warning.kind == "empty_shard"}
        unused_shards = sorted(shards - shards_in_fleet - shards_with_warning)
        texts = [f"no aggregate names the shard {name}, so it has no hosts" for name in unused_shards]
        texts += [warning.message for warning in status_warnings]
        # The checks above read the mirror (our copy of Nova's data), so the user must be told if the mirror is stale.
        # `warnings.find` reports a stale mirror only while services are running.
        if (mirror := database_state.status.mirror) and mirror.is_stale and mirror.stale_message not in texts:
            messages.warn(mirror.stale_message)
        problems += [Problem("database", None, text, is_error=False) for text in texts]
        shards |= shards_in_fleet
    rules_by_shard = {shard: resolve(settings.rules, shard, aggregates) for shard in sorted(shards)}
    problems += _plugin_problems(settings.rules, list(rules_by_shard), aggregates)
    problems += _route_problems(settings, database_state)
    if args.format == "json":
        print_json({"shard": shard, "settings": rules.settings} for shard, rules in rules_by_shard.items())
        print_json({"profile": name, "settings": overrides} for name, overrides in settings.rules.profiles.items())
        if database_state.status is None:
            messages.warn(database_state.why_no_status)
        _print_problems(args, problems)
    else:
        _print_problems(args, problems)
        remark = f" ({database_state.why_no_status})" if database_state.why_no_status else ""
        database = database_state.location + remark
        draw_configuration(Screen(), loaded, database, rules_by_shard, with_defaults=args.all)
    return Exit.BAD_INPUT if any(problem.is_error for problem in problems) else Exit.DONE


def _plugin_problems(rules: RuleSettings, shards: Sequence[str], aggregates: Sequence[Aggregate]) -> Iterator[Problem]:
    """Build each shard's plugins as a worker would, and yield the failures."""
    frameworks = FrameworkCache()
    for profile in (None, *rules.profiles):
        shards_by_error: dict[str, list[str]] = {}
        for shard in shards:
            if error := frameworks.find_error(rules, shard, aggregates, profile):
                shards_by_error.setdefault(error, []).append(shard)
        # A profile that fails in only some shards is just a warning, because it may be meant for the other shards.
        is_error = profile is None or sum(map(len, shards_by_error.values())) == len(shards)
        for message, failed_shards in shards_by_error.items():
            subject = f"shard {', '.join(failed_shards)}" + (f" with the profile {profile}" if profile else "")
            yield Problem(subject, None, message, is_error=is_error)


def _read_database(settings: Settings) -> _DatabaseState:
    """Read the database without changing it. `open_ledger` is not used because it can create or upgrade a schema."""
    database = Database(settings.database.url)
    try:
        if database.backend == "sqlite" and not Path(database.location).exists():
            return _DatabaseState(database.location, "the database does not exist yet, so there is no `conf:` metadata")
        if database.backend != "sqlite":
            require_current(database)
        ledger = Ledger(database, nova_mode=settings.nova is not None)
        if ledger.nova_mode and ledger.mirror.status().age is None:
            return _DatabaseState(database.location, "the mirror is empty until `nova check` or `serve` has run")
        values = _read_fleet_values(ledger) if settings.router.routes and not settings.nova else None
        return _DatabaseState(database.location, "", warnings.DeploymentStatus.of(ledger, settings), values)
    except Unreachable as error:
        why_no_status = "the aggregates' `conf:` metadata is not shown"
        return _DatabaseState(database.location, why_no_status, connection_error=str(error))
    except SchedulerError as error:
        return _DatabaseState(database.location, f"the aggregates' `conf:` metadata is not shown: {error}")
    finally:
        database.close()


def _read_fleet_values(ledger: Ledger) -> KnownValues | None:
    """Return the hosts' zones, resource classes and traits, or None if there are no hosts.

    Outside Nova mode, callers choose their own flavors and projects, so those values cannot be listed.
    """
    if not (hosts := list(all_rows(ledger.hosts))):
        return None
    return {
        "zone": {metadata[ZONE_KEY] for metadata in ledger.aggregate_metadata().values() if ZONE_KEY in metadata},
        "resources": {name for host in hosts for name in host.capacity},
        "traits": {trait for host in hosts for trait in host.traits},
    }


def _route_problems(settings: Settings, database_state: _DatabaseState) -> Iterator[Problem]:
    cloud_values = database_state.route_values
    if settings.nova and settings.router.routes:
        # `check_connections` has already reported a database that cannot be read.
        with contextlib.suppress(SchedulerError):
            cloud_values = read_route_values(settings.nova)
    return find_unmatched_values(settings.router.routes, cloud_values or {})


def _print_problems(args: Namespace, problems: list[Problem]) -> None:
    if args.format == "json":
        fields = ("severity", "file", "line", "message")
        print_json({field: getattr(problem, field) for field in fields} for problem in problems)
    else:
        draw_problems(Screen(), problems)
