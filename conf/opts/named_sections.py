"""Defines the options of named sections, such as [route:NAME] and [quota:PROJECT], and validates the section names."""

import re
from collections.abc import Collection, Mapping
from typing import Final

from oslo_config import cfg, types

from shardsched.api.validation.inventory import check_shard_name
from shardsched.conf.parsing.problems import mask_password, quote_masked
from shardsched.conf.parsing.values import ValidatedOpt, index_opts
from shardsched.model import limits, plugins
from shardsched.model.errors import InvalidInput, quoted, suggestion
from shardsched.model.text.names import check_name

SHARD_PREFIX: Final = "shard:"
ROUTE_PREFIX: Final = "route:"
PROFILE_PREFIX: Final = "profile:"
QUOTA_PREFIX: Final = "quota:"
RUNTIME_CLASS_PREFIX: Final = "runtime_class:"
PREFIXES: Final = (SHARD_PREFIX, ROUTE_PREFIX, PROFILE_PREFIX, QUOTA_PREFIX, RUNTIME_CLASS_PREFIX)


def normalize_section_name(prefix: str, name: str) -> str:
    """Return the section's lookup key. Raise ValueError if `name`, the part after the prefix, is invalid."""
    if prefix == SHARD_PREFIX:
        _validate_shard_names((name,))
    elif prefix == PROFILE_PREFIX:
        normalize_profile_name(name)
    elif prefix == QUOTA_PREFIX:
        try:
            check_name(name, ())
        except InvalidInput as error:
            raise ValueError(f"invalid project name in a quota section: {error.cause}") from None
        # Project names are case-sensitive, unlike the names of all other sections.
        return prefix + name
    return prefix + name.lower()


def normalize_profile_name(name: str) -> str:
    """Return the name in lower case, because section names ignore case. Raise ValueError if it is invalid."""
    if not re.fullmatch(r"[a-z0-9_.-]{1,64}", name.lower()):
        raise ValueError("a profile's name must be 1 to 64 letters, digits, dots, hyphens or underscores")
    return name.lower()


def describe_unknown_profile(name: str, profiles: Collection[str]) -> str:
    listing = f"; the profiles are {', '.join(sorted(profiles))}" if profiles else "; no [profile:NAME] is configured"
    return f"there is no profile {quoted(name)}{suggestion(name, profiles) or listing}"


def get_route_opts() -> dict[str, cfg.Opt]:
    """Return the options of a [route:NAME] section. Each installed matcher plugin adds one."""
    return index_opts(
        *(cfg.ListOpt(name) for name in sorted(plugins.installed(plugins.MATCHERS).classes)),
        *(ValidatedOpt(name, _validate_shard_names, types.List()) for name in ("shard", "fallback")),
        ValidatedOpt("profile", normalize_profile_name),
    )


def _validate_shard_names(names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        try:
            # The error message quotes the name, which could be a pasted URL with a password.
            check_shard_name(mask_password(name))
        except InvalidInput as error:
            hint = suggestion(name, [name.lower()]) if re.fullmatch(r"[\w-]{1,64}", name, re.ASCII) else ""
            raise ValueError(error.cause + hint) from None
    return tuple(dict.fromkeys(names))


def _parse_amounts(items: tuple[str, ...]) -> Mapping[str, int]:
    amounts: dict[str, int] = {}
    for item in items:
        match = re.fullmatch(r"(\S+?)\s*:\s*([0-9]{1,18})", item)
        if not match or int(match[2]) > limits.AMOUNT:
            raise ValueError(f"expected CLASS:AMOUNT with an integer, such as 'VCPU:100', got {quote_masked(item)}")
        if match[1] in amounts:
            raise ValueError(f"{quote_masked(match[1])} is listed twice; keep one")
        amounts[match[1]] = int(match[2])
    return amounts


QUOTA_OPTS: Final = index_opts(ValidatedOpt("limits", _parse_amounts, types.List()))
RUNTIME_CLASS_OPTS: Final = index_opts(ValidatedOpt("overhead", _parse_amounts, types.List()))
