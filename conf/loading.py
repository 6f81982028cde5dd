"""Loads the configuration into immutable settings. Nothing is cached, so a reload is simply another call."""

import functools
import itertools
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from oslo_config import cfg

from shardsched.conf import plugin_catalog
from shardsched.conf.nova import nova_mode, out_of_tree, stock_scheduler
from shardsched.conf.opts import database, libraries, named_sections, scheduler, service
from shardsched.conf.opts.load import LOAD_OPTS
from shardsched.conf.parsing import ini, sources, values
from shardsched.conf.parsing.problems import Location, Problem, format_header
from shardsched.conf.routing.routes import build_routes
from shardsched.conf.settings import QueueSettings, RouterSettings, RuleOptionValue, RuleSettings, Settings
from shardsched.conf.validation.sections import Section, Sections, merge_blocks
from shardsched.model.errors import InvalidInput
from shardsched.model.hosts.load import HostLoadSettings


@dataclass(frozen=True)
class LoadedConfig:
    """The result of loading the configuration. `files` lists the files that were read, lowest precedence first."""

    settings: Settings
    files: tuple[str, ...]
    warnings: tuple[Problem, ...]
    values: Mapping[str, Mapping[str, Any]] = field(repr=False)  # The parsed values, by section and then by option.

    @functools.cached_property
    def oslo_conf(self) -> cfg.ConfigOpts:
        """A private ConfigOpts object for oslo.messaging and oslo.log. The first access imports both libraries."""
        return libraries.build_config_opts(self.values)


class InvalidConfiguration(InvalidInput):
    """Raised for an invalid configuration. The message has one line for each error.

    `valid_part` is the configuration without the invalid values. Use it only to find out where to log the errors.
    """

    def __init__(self, valid_part: LoadedConfig, problems: Sequence[Problem]) -> None:
        super().__init__("\n".join(str(problem) for problem in problems if problem.is_error))
        self.valid_part = valid_part


def load(config_files: Sequence[str] = (), config_dirs: Sequence[str] = ()) -> LoadedConfig:
    """Load the configuration, or raise InvalidConfiguration.

    If `config_files` is empty, the default files are read. If `config_dirs` is empty, the default folders are read.
    """
    return load_in_order(sources.with_defaults(config_files, config_dirs), {})


def load_in_order(
    paths: Sequence[sources.ConfigSource], flags: Mapping[str, str], *, needs_nova: bool = False
) -> LoadedConfig:
    """Load exactly these files and folders. `flags` are [DEFAULT] options from the command line, and take precedence.

    If `needs_nova` is set, the files must enable Nova mode (the mode in which shardsched replaces nova-scheduler).
    """
    config, problems = _read(paths, flags, needs_nova=needs_nova)
    if any(problem.is_error for problem in problems):
        raise InvalidConfiguration(config, problems)
    return config


def check_in_order(
    paths: Sequence[sources.ConfigSource], *, needs_nova: bool = False
) -> tuple[LoadedConfig | None, list[Problem]]:
    """Return the configuration (None if it has an error) and all errors and warnings, in file order."""
    config, problems = _read(paths, {}, needs_nova=needs_nova)
    return None if any(problem.is_error for problem in problems) else config, problems


def default_rules(*, in_nova_mode: bool) -> RuleSettings:
    """Return the filter and weigher options of a configuration that sets none."""
    return _build_rule_settings(Sections(Section), [], in_nova_mode=in_nova_mode)


def _read(
    paths: Sequence[sources.ConfigSource], flags: Mapping[str, str], *, needs_nova: bool
) -> tuple[LoadedConfig, list[Problem]]:
    problems: list[Problem] = []
    hostname = socket.gethostname()
    files = sources.list_files(paths, problems)
    blocks, nova_files = _parse_sources(files, problems)
    sections = merge_blocks([*blocks, *sources.read_flags(flags)], hostname, problems, nova_files)
    in_nova_mode = nova_files is not None
    if needs_nova and not in_nova_mode:
        cause = f"[api_database] connection is not set (read: {', '.join(files) or 'no file'})"
        problems.append(Problem("Nova", None, f"{cause}; pass nova.conf with --config-file"))
    problems += nova_mode.find_problems(sections) if in_nova_mode else nova_mode.find_unused_databases(sections)
    # The ledger is shardsched's own database. In Nova mode it cannot use [database], which names Nova's cell0.
    ledger_section = "shardsched_database" if in_nova_mode else "database"
    for key, location in sections[ledger_section].locations.items():
        if key not in database.DATABASE_OPTS:
            problems.append(location.warning(f"[{ledger_section}] {key} has no effect on shardsched; remove it"))
    default_section = sections["DEFAULT"].with_defaults(service.DEFAULT_OPTS)
    rules = _build_rule_settings(sections, problems, in_nova_mode=in_nova_mode)
    if nova_files is not None:
        out_of_tree_settings = out_of_tree.build_settings(sections, blocks, nova_files)
        problems += out_of_tree.find_unknown_classes(sections, out_of_tree_settings)
        rules = replace(rules, out_of_tree=out_of_tree_settings)
    settings = Settings(
        host=default_section["host"] or hostname,
        transport_url=default_section["transport_url"],
        database=database.build_database_settings(sections[ledger_section].values),
        router=_build_router_settings(sections, problems, in_nova_mode=in_nova_mode),
        rules=rules,
        status_listen=sections["status"].values.get("listen"),
        nova=nova_mode.build_settings(sections, stock_scheduler.build_settings(blocks)) if in_nova_mode else None,
    )
    file_order: dict[str | None, int] = {file: index for index, file in enumerate(files)}
    problems = sorted(dict.fromkeys(problems), key=lambda issue: (file_order.get(issue.file, -1), issue.line or 0))
    all_values = {name: section.values for name, section in sections.items()} | {"DEFAULT": default_section}
    return LoadedConfig(settings, tuple(files), tuple(problems), all_values), problems


def _parse_sources(files: Sequence[str], problems: list[Problem]) -> tuple[list[ini.Block], set[str] | None]:
    """Parse all files and the environment into blocks (a `[header]` with its entries).

    Return the blocks, and the set of files that belong to Nova. Outside Nova mode, that set is None.
    """
    contents = {file: sources.read_file(file, problems) for file in files}
    syntax_errors: dict[str, list[Problem]] = {file: [] for file in files}
    blocks_by_file = {file: ini.parse_lenient(contents[file], file, syntax_errors[file]) for file in files}
    environment = list(sources.read_environment())
    nova_files = None
    if nova_mode.is_enabled(itertools.chain(*blocks_by_file.values(), environment)):
        nova_files = {file for file in files if nova_mode.is_nova_file(blocks_by_file[file])}
        for file in nova_files:
            # Parse Nova's files exactly as Nova does. The lenient parser takes ` #` as the start of a comment, but in
            # Nova's files it can be part of a password.
            if (strict_blocks := ini.parse_strict(contents[file], file)) is not None:
                blocks_by_file[file], syntax_errors[file] = strict_blocks, []
    problems += itertools.chain(*syntax_errors.values())
    blocks = [*(block for file in files for block in blocks_by_file[file]), *environment]
    return blocks, nova_files if nova_mode.is_enabled(blocks) else None


def _build_router_settings(sections: Sections, problems: list[Problem], *, in_nova_mode: bool) -> RouterSettings:
    quotas = {}
    for project, section in sections.with_prefix(named_sections.QUOTA_PREFIX).items():
        header = format_header(named_sections.QUOTA_PREFIX + project)
        if in_nova_mode:
            message = f"{header} is refused in Nova mode, where Nova enforces the quotas; use `openstack quota set`"
            problems.append(section.location.error(message))
        elif "limits" not in section.locations:
            problems.append(section.location.error(f"{header} has no limits; add some, such as `limits = VCPU:100`"))
        elif limits := section.values.get("limits"):
            quotas[project] = limits
    runtime_classes = sections.with_prefix(named_sections.RUNTIME_CLASS_PREFIX)
    values = sections["router"].with_defaults(service.ROUTER_OPTS)
    values["routes"] = build_routes(sections, problems)
    host_load_settings = HostLoadSettings(**sections["load"].with_defaults(LOAD_OPTS))
    if host_load_settings.prometheus_url and host_load_settings.max_age <= host_load_settings.interval:
        location = sections["load"].locations.get("interval") or sections["load"].locations["max_age"]
        message = "[load] max_age must be more than interval, or each sample goes stale before the next one is read"
        problems.append(location.error(message))
    return RouterSettings(
        **values,
        queue=QueueSettings(**sections["queue"].with_defaults(service.QUEUE_OPTS)),
        load=host_load_settings,
        quotas=quotas,
        runtime_classes={name: section.values.get("overhead", {}) for name, section in runtime_classes.items()},
    )


def _build_rule_settings(sections: Sections, problems: list[Problem], *, in_nova_mode: bool) -> RuleSettings:
    base: dict[str, RuleOptionValue] = {}
    opts_by_section = {"filter_scheduler": scheduler.get_filter_scheduler_opts(), "scheduler": scheduler.SCHEDULER_OPTS}
    for name, opts in opts_by_section.items():
        for key, opt in opts.items():
            if key not in sections[name].locations:
                try:
                    base[key] = RuleOptionValue(values.get_default(opt))
                except ValueError as error:
                    problems.append(Location().error(f"[{name}] {key}: {error}"))
        base |= {key: value for key, value in _to_option_values(name, sections[name]).items() if key in opts}
    if in_nova_mode and (weighers := base.get("weight_classes")) and weighers.is_default:
        base["weight_classes"] = RuleOptionValue(
            tuple(name for name in weighers.value if name in plugin_catalog.NOVA_WEIGHERS)
        )
    base |= _to_option_values("metrics", sections["metrics"])
    shards, profiles = (
        {name: _to_option_values(prefix + name, section) for name, section in sections.with_prefix(prefix).items()}
        for prefix in (named_sections.SHARD_PREFIX, named_sections.PROFILE_PREFIX)
    )
    for name, section in sections.items():
        # Only [filter_scheduler] and the sections with a prefix, such as [shard:NAME], can refer to a profile.
        profile = section.values.get("profile") if name == "filter_scheduler" or ":" in name else None
        if profile and profile not in profiles:
            message = named_sections.describe_unknown_profile(profile, profiles)
            problems.append(section.locations["profile"].error(f"{format_header(name)}: {message}"))
    return RuleSettings(base, shards, profiles)


def _to_option_values(name: str, section: Section) -> dict[str, RuleOptionValue]:
    return {
        key: RuleOptionValue(value, f"[{name}] in {section.locations[key]}") for key, value in section.values.items()
    }
