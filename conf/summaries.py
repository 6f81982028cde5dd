"""Settings as text that is safe to store and show, and is equal exactly when the settings are."""

import dataclasses
import hashlib
from collections.abc import Mapping

from shardsched.conf.parsing.problems import names_a_secret, without_password
from shardsched.conf.settings import Route, RouterSettings, RuleSettings, Setting

# These size one process to its machine, so routers may differ in them.
_OWN_AFFAIR = ("max_calls_per_shard", "max_requests_per_shard")


def of_router(router: RouterSettings) -> dict[str, str]:
    apart = ("routes", "queue", "quotas", "runtime_classes", *_OWN_AFFAIR)
    plain = (field.name for field in dataclasses.fields(router) if field.name not in apart)
    return (
        {name: as_text(name, getattr(router, name)) for name in plain}
        | {f"queue.{name}": as_text(name, value) for name, value in dataclasses.asdict(router.queue).items()}
        | {"routes": ", ".join(route.name for route in router.routes)}
        | {f"route:{route.name}": _route_text(route) for route in router.routes}
        | {f"runtime_class:{name}": _amounts_text(overhead) for name, overhead in router.runtime_classes.items()}
        | {"quotas": _quotas_text(router.quotas)}
    )


def of_rules(settings: Mapping[str, Setting]) -> dict[str, str]:
    return {name: as_text(name, setting.value) for name, setting in settings.items()}


def of_shard(rules: RuleSettings, shard: str) -> dict[str, Setting]:
    """What the files set for a shard. Each profile is one more entry, `profile:NAME`."""
    found = {**rules.base, **rules.shards.get(shard, {})}
    for name, settings in rules.profiles.items():
        text = "; ".join(f"{option} = {value}" for option, value in sorted(of_rules(settings).items()))
        found[f"profile:{name}"] = Setting(text, f"[profile:{name}]")
    return found


def sources(settings: Mapping[str, Setting]) -> dict[str, str]:
    """Where each option that is not at its default was set."""
    return {name: setting.source for name, setting in settings.items() if setting.source != "default"}


def matches(route: Route) -> str:
    return "; ".join(f"{key} = {', '.join(values)}" for key, values in sorted(route.match.items())) or "every request"


def digest(settings: Mapping[str, str]) -> str:
    return _short_hash(repr(sorted(settings.items())))


def as_text(name: str, value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    text = ", ".join(map(str, value)) if isinstance(value, tuple | list) else "" if value is None else str(value)
    is_secret = text and ((":" not in name and names_a_secret(name)) or without_password(text) != text)
    return f"(hidden {_short_hash(text)[:4]})" if is_secret else text


def _route_text(route: Route) -> str:
    profile = f"; profile {route.profile}" if route.profile else ""
    return f"{matches(route)} -> {', '.join(route.shards)}; then {', '.join(route.fallback) or 'none'}{profile}"


def _amounts_text(amounts: Mapping[str, int]) -> str:
    return ", ".join(f"{name}:{amount}" for name, amount in sorted(amounts.items()))


def _quotas_text(quotas: Mapping[str, Mapping[str, int]]) -> str:
    """There may be thousands."""
    ordered = sorted((project, sorted(limits.items())) for project, limits in quotas.items())
    return f"{len(quotas)} with the digest {_short_hash(repr(ordered))}" if quotas else "none"


def _short_hash(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=4).hexdigest()
