"""Read the configuration into frozen settings. Each call starts afresh, so a reload is another call."""

import functools
import itertools
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from oslo_config import cfg

from shardsched.conf import plugin_catalog
from shardsched.conf.nova import files as nova_files
from shardsched.conf.nova import settings as nova_mode
from shardsched.conf.opts import libraries, options
from shardsched.conf.opts.database import database_settings
from shardsched.conf.opts.profiles import no_such_profile
from shardsched.conf.opts.queue import QUEUE
from shardsched.conf.opts.quotas import QUOTA_PREFIX
from shardsched.conf.opts.runtime_classes import RUNTIME_CLASS_PREFIX
from shardsched.conf.parsing import sources, values
from shardsched.conf.parsing.ini import Block
from shardsched.conf.parsing.problems import Place, Problem
from shardsched.conf.parsing.schema import PROFILE_PREFIX, SHARD_PREFIX, bracketed
from shardsched.conf.parsing.sections import Section, merge
from shardsched.conf.routes import build_routes
from shardsched.conf.settings import DatabaseSettings, QueueSettings, RouterSettings, RuleSettings, Setting, Settings
from shardsched.model.errors import InvalidInput

__all__ = ["Loaded", "Problem", "check", "load"]


@dataclass(frozen=True)
class Loaded:
    """`files` are those that were read, the weakest first."""

    settings: Settings
    files: tuple[str, ...]
    warnings: tuple[Problem, ...]
    _values: Mapping[str, Mapping[str, Any]] = field(repr=False)

    @functools.cached_property
    def oslo(self) -> cfg.ConfigOpts:
        """A private ConfigOpts for oslo.messaging and oslo.log. The first use imports both."""
        return libraries.build_config_opts(self._values)


def load(config_files: Sequence[str] = (), config_dirs: Sequence[str] = (), last: Sequence[str] = ()) -> Loaded:
    """Raises InvalidInput, whose text has a line for each mistake. The files in `last` win over all others."""
    loaded, problems = check(config_files, config_dirs, last)
    if loaded is None:
        raise InvalidInput("\n".join(str(problem) for problem in problems if problem.is_error))
    return loaded


def check(
    config_files: Sequence[str] = (), config_dirs: Sequence[str] = (), last: Sequence[str] = ()
) -> tuple[Loaded | None, list[Problem]]:
    """The configuration, or None if it has an error, and every error and warning in the order of the files."""
    problems: list[Problem] = []
    machine = socket.gethostname()
    files = [*sources.find_files(config_files, config_dirs, problems), *last]
    blocks, novas = _read(files, problems)
    sections = merge(blocks, machine, problems, novas)
    if novas is None:
        nova_mode.check_outside_nova_mode(sections, problems)
    ledger = "database" if novas is None else "shardsched_database"
    general = _with_defaults(sections.get("DEFAULT", Section()), options.GENERAL)
    router = _with_defaults(sections.get("router", Section()), options.ROUTER)
    router["queue"] = QueueSettings(**_with_defaults(sections.get("queue", Section()), QUEUE))
    router["routes"] = build_routes(sections, problems)
    router["quotas"] = _quotas(sections, problems, in_nova_mode=novas is not None)
    router["runtime_classes"] = {
        name.removeprefix(RUNTIME_CLASS_PREFIX): section.values.get("overhead", {})
        for name, section in sections.items()
        if name.startswith(RUNTIME_CLASS_PREFIX)
    }
    settings = Settings(
        host=general["host"] or machine,
        transport_url=general["transport_url"],
        database=_ledger(ledger, sections.get(ledger, Section()), problems),
        router=RouterSettings(**router),
        rules=_rules(sections, problems, under_nova=novas is not None),
        status_listen=sections.get("status", Section()).values.get("listen"),
        nova=None if novas is None else nova_mode.build_nova(sections, problems),
    )
    order: dict[str | None, int] = {file: index for index, file in enumerate(files)}
    problems = sorted(dict.fromkeys(problems), key=lambda found: (order.get(found.file, -1), found.line or 0))
    if any(problem.is_error for problem in problems):
        return None, problems
    for_oslo = {name: section.values for name, section in sections.items()} | {"DEFAULT": general}
    if settings.nova:
        # It names queues after the program and needs Nova's lock folder. Callers cannot tell whether we use it.
        for_oslo.get("oslo_messaging_rabbit", {}).pop("use_queue_manager", None)
    return Loaded(settings, tuple(files), tuple(problems), for_oslo), problems


def _read(files: Sequence[str], problems: list[Problem]) -> tuple[list[Block], set[str] | None]:
    """Every source's blocks and, in Nova mode, which files are Nova's."""
    faults: dict[str, list[Problem]] = {file: [] for file in files}
    by_file = {file: sources.read_file(file, faults[file]) for file in files}
    environment = list(sources.read_environment())
    novas = None
    if nova_files.is_nova_mode(itertools.chain(*by_file.values(), environment)):
        novas = nova_files.novas_among(by_file)
        for file in novas:
            if (as_nova_reads_it := nova_files.reread(file)) is not None:
                by_file[file], faults[file] = as_nova_reads_it, []
    problems += itertools.chain(*faults.values())
    blocks = [*(block for file in files for block in by_file[file]), *environment]
    return blocks, novas if nova_files.is_nova_mode(blocks) else None


def _with_defaults(section: Section, opts: Mapping[str, cfg.Opt]) -> dict[str, Any]:
    return {name: values.default(opt) for name, opt in opts.items()} | section.values


def _ledger(name: str, section: Section, problems: list[Problem]) -> DatabaseSettings:
    for key, place in section.places.items():
        if key not in options.DATABASE:
            problems.append(place.warning(f"[{name}] {key} has no effect on shardsched; remove it"))
    return database_settings(section)


def _quotas(sections: Mapping[str, Section], problems: list[Problem], *, in_nova_mode: bool) -> dict[str, Any]:
    quotas = {}
    for name, section in sections.items():
        if not name.startswith(QUOTA_PREFIX):
            continue
        if in_nova_mode:
            cause = "is refused in Nova mode, where Nova keeps the quotas; use `openstack quota set`"
            problems.append(section.place.error(f"{bracketed(name)} {cause}"))
        elif "limits" not in section.places:
            problems.append(section.place.error(f"{bracketed(name)} has no limits; add some, as in limits = VCPU:100"))
        elif limits := section.values.get("limits"):
            quotas[name.removeprefix(QUOTA_PREFIX)] = limits
    return quotas


def _rules(sections: Mapping[str, Section], problems: list[Problem], *, under_nova: bool) -> RuleSettings:
    base: dict[str, Setting] = {}
    for name, opts in (("filter_scheduler", options.filter_scheduler()), ("scheduler", options.SCHEDULER)):
        section = sections.get(name, Section())
        for key, opt in opts.items():
            if key not in section.places:
                try:
                    base[key] = Setting(values.default(opt), "default")
                except ValueError as fault:
                    problems.append(Place().error(f"[{name}] {key}: {fault}"))
        base |= {key: setting for key, setting in _settings_in(name, section).items() if key in opts}
    if under_nova and (weighers := base.get("weight_classes")) and weighers.source == "default":
        base["weight_classes"] = Setting(tuple(filter(plugin_catalog.is_novas_weigher, weighers.value)), "default")
    base |= _settings_in("metrics", sections.get("metrics", Section()))
    shards, profiles = (
        {
            name.removeprefix(prefix): _settings_in(name, each)
            for name, each in sections.items()
            if name.startswith(prefix)
        }
        for prefix in (SHARD_PREFIX, PROFILE_PREFIX)
    )
    for name, section in sections.items():
        chosen = section.values.get("profile") if name == "filter_scheduler" or ":" in name else None
        if chosen and chosen not in profiles:
            problems.append(section.places["profile"].error(f"{bracketed(name)}: {no_such_profile(chosen, profiles)}"))
    return RuleSettings(base, shards, profiles)


def _settings_in(name: str, section: Section) -> dict[str, Setting]:
    return {key: Setting(value, f"[{name}] in {section.places[key]}") for key, value in section.values.items()}
