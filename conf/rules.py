"""Resolves the rules of one shard: its filters, weighers and other plugins, with their options.

From lowest to highest precedence, the options come from `[filter_scheduler]`, `[shard:NAME]`, aggregate metadata
whose key starts with `conf:`, and `[profile:NAME]`.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from oslo_config import cfg

from shardsched.conf.opts.named_sections import describe_unknown_profile
from shardsched.conf.opts.scheduler import get_shard_opts
from shardsched.conf.parsing import values
from shardsched.conf.plugin_catalog import is_dotted_path
from shardsched.conf.settings import RuleOptionValue, RuleSettings
from shardsched.model import plugins
from shardsched.model.errors import InvalidInput, quoted, suggestion
from shardsched.model.hosts.inventory import OVERRIDE_PREFIX, SHARD_KEY, Aggregate, Inventory
from shardsched.model.numa.topology import PoolSizes
from shardsched.model.out_of_tree import PLUGIN_NAME, EnabledClasses, OutOfTreeSettings
from shardsched.model.plugins import Rules


@dataclass(frozen=True)
class ShardRules:
    """A shard's resolved rules, with the settings that they were built from."""

    rules: Rules
    settings: Mapping[str, RuleOptionValue]  # The value and the source of every option.
    warnings: tuple[str, ...]


def resolve(conf: RuleSettings, shard: str, aggregates: Iterable[Aggregate], profile: str | None = None) -> ShardRules:
    """Return the shard's rules. Invalid `conf:` metadata is skipped with a warning.

    The aggregates of other shards are ignored. `profile` replaces the shard's default profile. An unknown `profile`
    raises InvalidInput, which is the only error.
    """
    shard_aggregates = [aggregate for aggregate in aggregates if aggregate.metadata.get(SHARD_KEY) == shard]
    shard_aggregates.sort(key=lambda aggregate: aggregate.name)
    overrides, warnings = _read_conf_metadata(shard_aggregates, conf.out_of_tree)
    if (override := overrides.get("profile")) and override.value and override.value not in conf.profiles:
        cause = describe_unknown_profile(override.value, conf.profiles)
        warnings.append(f"'conf:profile' on {override.source} is ignored: {cause}")
        del overrides["profile"]
    settings = {**conf.base, **conf.shards.get(shard, {}), **overrides}
    if profile is not None:
        if profile.lower() not in conf.profiles:
            raise InvalidInput(describe_unknown_profile(profile, conf.profiles), ("profile",))
        settings["profile"] = RuleOptionValue(profile.lower(), "the request or its route")
    settings |= conf.profiles.get(settings["profile"].value, {})
    options = {name: setting.value for name, setting in settings.items()}
    del options["shuffle_best_same_weighed_hosts"]  # This Nova option is accepted, but has no effect.
    pool_sizes = PoolSizes(options.pop("exclusive_pool_cpus"), options.pop("shared_pool_cpus"))
    resolved_rules = Rules(
        filters=options.pop("enabled_filters"),
        weighers=options.pop("weight_classes"),
        max_alternates=options.pop("max_attempts") - 1,
        host_subset_size=options.pop("host_subset_size"),
        random_seed=options.pop("random_seed"),
        max_report_age=options.pop("max_report_age"),
        plugins=options.pop("plugins"),
        driver=options.pop("driver"),
        profile=options.pop("profile"),
        pool_sizes=None if pool_sizes == PoolSizes() else pool_sizes,
        options=options,
        is_dry_run=conf.is_dry_run,
    )
    if conf.out_of_tree:
        has_weighers_from_metadata = settings["weight_classes"] is overrides.get("weight_classes")
        resolved_rules = _separate_out_of_tree(resolved_rules, conf.out_of_tree, has_weighers_from_metadata)
    return ShardRules(resolved_rules, settings, tuple(warnings))


def _separate_out_of_tree(rules: Rules, settings: OutOfTreeSettings, has_weighers_from_metadata: bool) -> Rules:
    """Move the out-of-tree classes (an operator's own Nova filters and weighers) to the plugin that runs them."""
    installed = plugins.installed(plugins.FILTERS).classes
    moved_filters = tuple(name for name in rules.filters if name not in installed or settings.lists_filter(name))
    moved_weighers = tuple(name for name in rules.weighers if is_dotted_path(name))
    rules = replace(
        rules,
        filters=tuple(name for name in rules.filters if name not in moved_filters),
        weighers=tuple(name for name in rules.weighers if name not in moved_weighers),
    )
    # A driver (an external scheduler) chooses the host, so the weighers do not run.
    moved_weighers = () if rules.driver else moved_weighers
    if not (moved_filters or moved_weighers):
        return rules
    classes = EnabledClasses(settings, moved_filters, moved_weighers, rules.filters, has_weighers_from_metadata)
    # A simulation (`is_dry_run`) leaves the plugin out, because the classes read the real cloud from Nova's databases.
    return replace(rules, out_of_tree=classes, plugins=rules.plugins + (() if rules.is_dry_run else (PLUGIN_NAME,)))


def check_conf_metadata(inventory: Inventory, out_of_tree: OutOfTreeSettings | None = None) -> None:
    """Raise InvalidInput for the first `conf:` metadata entry that is invalid or belongs to no shard."""
    opts = _opts_for(inventory.aggregates, out_of_tree)
    for index, aggregate in enumerate(inventory.aggregates):
        for key in _list_conf_keys(aggregate):
            path = ("aggregates", index, "metadata", key)
            try:
                _parse_conf_entry(key, aggregate.metadata[key], opts)
            except ValueError as error:
                raise InvalidInput(str(error), path) from None
            if SHARD_KEY not in aggregate.metadata:
                cause = f"this sets an option of a shard, but the aggregate {quoted(aggregate.name)} names no shard"
                raise InvalidInput(f"{cause}; add `{SHARD_KEY}: NAME` to its metadata", path)


def _read_conf_metadata(
    aggregates: list[Aggregate], out_of_tree: OutOfTreeSettings | None
) -> tuple[dict[str, RuleOptionValue], list[str]]:
    """Return the settings in the aggregates' `conf:` metadata, and any warnings.

    If several aggregates set an option, the first valid value is used.
    """
    opts = _opts_for(aggregates, out_of_tree)
    settings: dict[str, RuleOptionValue] = {}
    warnings = []
    for aggregate in aggregates:
        for key in _list_conf_keys(aggregate):
            source = f"aggregate {quoted(aggregate.name)}"
            try:
                name, value = _parse_conf_entry(key, aggregate.metadata[key], opts)
            except ValueError as error:
                warnings.append(f"{quoted(key)} on {source} is ignored: {error}")
                continue
            setting = settings.setdefault(name, RuleOptionValue(value, source))
            if setting.value != value:
                warnings.append(f"{setting.source} and {source} disagree on {key}; the first one's value is used")
    return settings, warnings


def _opts_for(aggregates: Iterable[Aggregate], out_of_tree: OutOfTreeSettings | None) -> dict[str, cfg.Opt]:
    """Return the options that `conf:` keys can set.

    Building the options is slow, so return an empty dict if no aggregate has a `conf:` key.
    """
    if not any(map(_list_conf_keys, aggregates)):
        return {}
    return get_shard_opts(out_of_tree.may_provide if out_of_tree else None)


def _list_conf_keys(aggregate: Aggregate) -> list[str]:
    """Return the `conf:` keys. Misspellings such as `Conf:` are included, so that they are rejected and not ignored."""
    return sorted(key for key in aggregate.metadata if key.strip().lower().startswith(OVERRIDE_PREFIX))


def _parse_conf_entry(key: str, text: str, opts: Mapping[str, cfg.Opt]) -> tuple[str, Any]:
    name = key.removeprefix(OVERRIDE_PREFIX)
    if name not in opts:
        hint = suggestion(key.partition(":")[2].strip(), opts).replace("mean '", f"mean '{OVERRIDE_PREFIX}")
        raise ValueError(f"no filter or weigher has this option{hint or '; metadata can set only their options'}")
    return name, values.parse(opts[name], text)
