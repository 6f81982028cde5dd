"""One shard's rules: `[filter_scheduler]`, then `[shard:NAME]`, then `conf:` metadata, then a profile."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from oslo_config import cfg

from shardsched.conf.opts import options
from shardsched.conf.opts.profiles import no_such_profile
from shardsched.conf.parsing import values
from shardsched.conf.settings import RuleSettings, Setting
from shardsched.model.errors import InvalidInput, quoted, suggestion
from shardsched.model.inventory import OVERRIDE_PREFIX, SHARD_KEY, Aggregate, Inventory
from shardsched.model.numa.topology import PoolSizes
from shardsched.model.plugins import Rules


@dataclass(frozen=True)
class ShardRules:
    """`settings` has the value and the source of every option."""

    rules: Rules
    settings: Mapping[str, Setting]
    warnings: tuple[str, ...]


def resolve(rules: RuleSettings, shard: str, aggregates: Iterable[Aggregate], profile: str | None = None) -> ShardRules:
    """A bad `conf:` value is skipped with a warning. Other shards' aggregates are ignored.

    `profile` stands in for the shard's own. Only if there is none of that name is anything raised: InvalidInput.
    """
    own = [aggregate for aggregate in aggregates if aggregate.metadata.get(SHARD_KEY) == shard]
    overrides, warnings = _overrides(sorted(own, key=lambda aggregate: aggregate.name))
    if (named := overrides.get("profile")) and named.value and named.value not in rules.profiles:
        warnings.append(f"'conf:profile' on {named.source} is ignored: {no_such_profile(named.value, rules.profiles)}")
        del overrides["profile"]
    settings = {**rules.base, **rules.shards.get(shard, {}), **overrides}
    if profile is not None:
        if profile.lower() not in rules.profiles:
            raise InvalidInput(no_such_profile(profile, rules.profiles), ("profile",))
        settings["profile"] = Setting(profile.lower(), "the request or its route")
    settings |= rules.profiles.get(settings["profile"].value, {})
    chosen = {name: setting.value for name, setting in settings.items()}
    del chosen["shuffle_best_same_weighed_hosts"]
    sizes = PoolSizes(chosen.pop("exclusive_pool_cpus"), chosen.pop("shared_pool_cpus"))
    resolved = Rules(
        filters=chosen.pop("enabled_filters"),
        weighers=chosen.pop("weight_classes"),
        alternates=chosen.pop("max_attempts") - 1,
        host_subset_size=chosen.pop("host_subset_size"),
        random_seed=chosen.pop("random_seed"),
        max_report_age=chosen.pop("max_report_age"),
        plugins=chosen.pop("plugins"),
        driver=chosen.pop("driver"),
        profile=chosen.pop("profile"),
        pool_sizes=None if sizes == PoolSizes() else sizes,
        options=chosen,
        rehearsal=rules.rehearsal,
    )
    return ShardRules(resolved, settings, tuple(warnings))


def check_overrides(inventory: Inventory) -> None:
    """Raise InvalidInput at the first `conf:` metadata that `resolve` would not use."""
    found = [
        (index, aggregate, key)
        for index, aggregate in enumerate(inventory.aggregates)
        for key in _override_keys(aggregate)
    ]
    known = options.per_shard() if found else {}
    for index, aggregate, key in found:
        path = ("aggregates", index, "metadata", key)
        try:
            _parse_override(key, aggregate.metadata[key], known)
        except ValueError as fault:
            raise InvalidInput(str(fault), path) from None
        if SHARD_KEY not in aggregate.metadata:
            cause = f"this sets a shard's option, but the aggregate {quoted(aggregate.name)} names no shard"
            raise InvalidInput(f"{cause}; add `{SHARD_KEY}: NAME` to its metadata", path)


def _overrides(aggregates: list[Aggregate]) -> tuple[dict[str, Setting], list[str]]:
    found = [(aggregate, key) for aggregate in aggregates for key in _override_keys(aggregate)]
    known = options.per_shard() if found else {}
    overrides: dict[str, Setting] = {}
    warnings = []
    for aggregate, key in found:
        source = f"aggregate {quoted(aggregate.name)}"
        try:
            name, value = _parse_override(key, aggregate.metadata[key], known)
        except ValueError as fault:
            warnings.append(f"{quoted(key)} on {source} is ignored: {fault}")
            continue
        winner = overrides.setdefault(name, Setting(value, source))
        if winner.value != value:
            warnings.append(f"{winner.source} and {source} disagree on {key}; the first wins, by name")
    return overrides, warnings


def _override_keys(aggregate: Aggregate) -> list[str]:
    """Near misses such as `Conf:` count, so that they are refused rather than taken for plain metadata."""
    return sorted(key for key in aggregate.metadata if key.strip().lower().startswith(OVERRIDE_PREFIX))


def _parse_override(key: str, text: str, known: Mapping[str, cfg.Opt]) -> tuple[str, Any]:
    name = key.removeprefix(OVERRIDE_PREFIX)
    if name not in known:
        written = key.partition(":")[2].strip()
        hint = suggestion(written, known).replace("mean '", f"mean '{OVERRIDE_PREFIX}")
        raise ValueError(f"no filter or weigher has this option{hint or '; no other kind can be overridden'}")
    return name, values.parse(known[name], text)
