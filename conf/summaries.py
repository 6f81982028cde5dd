"""Formats settings as text without secrets, so that processes can store, display and compare their configuration."""

import dataclasses
import hashlib
from collections.abc import Mapping

from shardsched.conf.parsing.problems import is_secret_name, mask_password
from shardsched.conf.settings import Route, RouterSettings, RuleOptionValue, RuleSettings


def router_settings(router: RouterSettings) -> dict[str, str]:
    """Return the settings that should be equal on all routers. Limits that depend on a machine's size are omitted."""
    machine_limits = ("max_calls_per_shard", "max_requests_per_shard")
    nested_names = ("routes", "queue", "load", "quotas", "runtime_classes")
    field_names = (field.name for field in dataclasses.fields(router))
    scalar_names = (name for name in field_names if name not in (*machine_limits, *nested_names))
    return (
        {name: format_value(name, getattr(router, name)) for name in scalar_names}
        | {f"queue.{name}": format_value(name, value) for name, value in dataclasses.asdict(router.queue).items()}
        | {f"load.{name}": format_value(name, getattr(router.load, name)) for name in ("max_age", "warm_up", "window")}
        | {"routes": ", ".join(route.name for route in router.routes)}
        | {f"route:{route.name}": _format_route(route) for route in router.routes}
        | {f"runtime_class:{name}": _format_amounts(overhead) for name, overhead in router.runtime_classes.items()}
        | {"quotas": _format_quotas(router.quotas)}
    )


def as_texts(settings: Mapping[str, RuleOptionValue]) -> dict[str, str]:
    return {name: format_value(name, setting.value) for name, setting in settings.items()}


def shard_settings(rules: RuleSettings, shard: str) -> dict[str, RuleOptionValue]:
    """Return a shard's settings from the configuration files, plus a `profile:NAME` entry for each profile."""
    settings = {**rules.base, **rules.shards.get(shard, {})}
    for name, profile in rules.profiles.items():
        text = "; ".join(f"{option} = {value}" for option, value in sorted(as_texts(profile).items()))
        settings[f"profile:{name}"] = RuleOptionValue(text, f"[profile:{name}]")
    return settings


def sources(settings: Mapping[str, RuleOptionValue]) -> dict[str, str]:
    """Return where each option was set. Options that were left at their default are omitted."""
    return {name: setting.source for name, setting in settings.items() if not setting.is_default}


def format_matchers(route: Route) -> str:
    return "; ".join(f"{key} = {', '.join(values)}" for key, values in sorted(route.match.items())) or "every request"


def digest(settings: Mapping[str, str]) -> str:
    return _short_hash(repr(sorted(settings.items())))


def format_value(name: str, value: object) -> str:
    """Return the value as text. A secret is replaced by a short hash, so that differences remain visible."""
    if isinstance(value, bool):
        return str(value).lower()
    text = ", ".join(map(str, value)) if isinstance(value, tuple | list) else "" if value is None else str(value)
    # A name with a colon, such as `profile:NAME`, names a section and not an option, so it never indicates a secret.
    has_secret_name = ":" not in name and is_secret_name(name)
    is_secret = text and (has_secret_name or mask_password(text) != text)
    return f"(hidden {_short_hash(text)[:4]})" if is_secret else text


def _format_route(route: Route) -> str:
    profile = f"; profile {route.profile}" if route.profile else ""
    fallback = ", ".join(route.fallback) or "none"
    return f"{format_matchers(route)} -> {', '.join(route.shards)}; then {fallback}{profile}"


def _format_amounts(amounts: Mapping[str, int]) -> str:
    return ", ".join(f"{name}:{amount}" for name, amount in sorted(amounts.items()))


def _format_quotas(quotas: Mapping[str, Mapping[str, int]]) -> str:
    """Return only a count and a hash, because there may be thousands of quotas."""
    sorted_quotas = sorted((project, sorted(limits.items())) for project, limits in quotas.items())
    return f"{len(quotas)} with the digest {_short_hash(repr(sorted_quotas))}" if quotas else "none"


def _short_hash(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=4).hexdigest()
