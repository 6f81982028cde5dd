"""Which sections and options exist, and what to tell someone who wrote another."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Final

from oslo_config import cfg, types

from shardsched.api.validation.requests import check_shard_name
from shardsched.conf.nova import files
from shardsched.conf.nova import options as nova_options
from shardsched.conf.opts import libraries, options
from shardsched.conf.opts.profiles import profile_name
from shardsched.conf.opts.quotas import QUOTA_OPTIONS, QUOTA_PREFIX, project_name
from shardsched.conf.opts.runtime_classes import RUNTIME_CLASS_OPTIONS, RUNTIME_CLASS_PREFIX
from shardsched.conf.parsing.problems import shown, without_password
from shardsched.conf.parsing.values import CheckedOpt
from shardsched.model import plugins
from shardsched.model.errors import InvalidInput, suggestion

SHARD_PREFIX: Final = "shard:"
ROUTE_PREFIX: Final = "route:"
PROFILE_PREFIX: Final = "profile:"


class Unknown(Exception):
    """A section or option that is not ours. Whether that is a mistake depends on who else reads the source."""


class Schema:
    def __init__(self, *, nova_mode: bool = False, auth_sections: Collection[str] = ()) -> None:
        """`auth_sections` are those that an `auth_section` option points keystoneauth to."""
        self._fixed = options.by_section()
        self._novas = _nova_sections(self._fixed["filter_scheduler"]) if nova_mode else {}
        self._keystoneauth = {*nova_options.SERVICE_SECTIONS, *auth_sections} if nova_mode else set()
        self._prefixed = {
            SHARD_PREFIX: options.per_shard(),
            ROUTE_PREFIX: _route_options(),
            PROFILE_PREFIX: options.per_profile(),
            QUOTA_PREFIX: QUOTA_OPTIONS,
            RUNTIME_CLASS_PREFIX: RUNTIME_CLASS_OPTIONS,
        }

    def section(self, header: str) -> str:
        """The section's name as it is looked up. Raises Unknown, or ValueError for a bad shard name."""
        if header == "DEFAULT":
            return header
        kind, colon, name = (part.strip() for part in header.partition(":"))
        section = f"{kind}{colon}{name}".lower()
        if name and section.startswith(SHARD_PREFIX):
            shard_names((name,))
            return section
        if name and section.startswith(PROFILE_PREFIX):
            return PROFILE_PREFIX + profile_name(name)
        if name and section.startswith(QUOTA_PREFIX):
            return QUOTA_PREFIX + project_name(name)
        if name and section.startswith((ROUTE_PREFIX, RUNTIME_CLASS_PREFIX)):
            return section
        if section in {*self._fixed, *self._novas, *self._keystoneauth} or section in libraries.messaging_options():
            return section
        raise Unknown(f"unknown section {shown(header)}{self._section_hint(without_password(header))}")

    def option(self, section: str, key: str) -> cfg.Opt:
        """Raises Unknown. The option's `dest` differs from `key` if that is an old name for it."""
        for opts in self._option_tables(section):
            if key in opts:
                return opts[key]
        if section in self._keystoneauth and re.fullmatch(r"\w[\w-]*", key):
            return cfg.StrOpt(key, secret=True)
        for opts in self._option_tables(section):
            for opt in opts.values():
                if any(old.name == key for old in opt.deprecated_opts):
                    return opt
        if section.startswith(ROUTE_PREFIX) and (why := plugins.installed(plugins.MATCHERS).broken.get(key)):
            raise Unknown(f"the matcher {key} failed to load ({' '.join(why.split())}); mend or remove it")
        raise Unknown(f"unknown option {shown(key)} in {bracketed(section)}{self._option_hint(section, key)}")

    def _option_tables(self, section: str) -> Iterator[Mapping[str, cfg.Opt]]:
        """Ours first, so that a file which sets only ours never imports the libraries."""
        kind, colon, _ = section.partition(":")
        if colon:
            yield self._prefixed.get(kind + colon, {})
            return
        yield self._fixed.get(section, {})
        yield self._novas.get(section, {})
        if section == "database" or section in options.NOVA_DATABASES:
            yield options.DATABASE
            yield options.OSLO_DB
        if section == "DEFAULT":
            yield libraries.log_options()
        yield libraries.messaging_options().get(section, {})

    def _section_hint(self, header: str) -> str:
        plain = [*self._fixed, *libraries.messaging_options()]
        kind, name = [*re.split(r"(?<!runtime)[\s:._-]+", header, maxsplit=1), ""][:2]
        # Only the part before the name is compared, or a long name would make every prefix look near.
        prefixes = difflib.get_close_matches(f"{kind[:80].lower()}:", self._prefixed, n=1)
        hint = suggestion(header, plain + [prefix + (name or "NAME") for prefix in prefixes])
        named = "shard:NAME, route:NAME, profile:NAME, runtime_class:NAME and quota:PROJECT"
        return hint or f"; the sections are {', '.join(self._fixed)}, {named}"

    def _option_hint(self, section: str, key: str) -> str:
        here = [name for opts in self._option_tables(section) for name in opts]
        if key.lower() not in here:
            for other in (*self._fixed, *libraries.messaging_options(), f"{ROUTE_PREFIX}NAME"):
                if any(key in opts for opts in self._option_tables(other)):
                    return f"; move it to [{other}]"
        listing = f"; the options are {', '.join(here)}" if len(here) < 15 else "; remove it"
        return suggestion(key, here) or listing


def resembles_ours(header: str) -> bool:
    """Whether an unknown section in Nova's file is more likely a slip than another service's."""
    kind, colon, _ = header.lower().partition(":")
    ours = ("shard", "route", "profile") if colon else (*files.OWN_SECTIONS, "filter_scheduler")
    return bool(difflib.get_close_matches(kind[:80], ours, cutoff=0.85))


def bracketed(section: str) -> str:
    return f"[{shown(section)[1:-1]}]"


def shard_names(names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        try:
            check_shard_name(without_password(name))
        except InvalidInput as fault:
            mend = suggestion(name, [name.lower()]) if re.fullmatch(r"[\w-]{1,64}", name, re.ASCII) else ""
            raise ValueError(fault.cause + mend) from None
    return tuple(dict.fromkeys(names))


def _nova_sections(rules: Mapping[str, cfg.Opt]) -> dict[str, dict[str, cfg.Opt]]:
    prefix = nova_options.METRICS_PREFIX
    metrics = {name.removeprefix(prefix): opt for name, opt in rules.items() if name.startswith(prefix)}
    return nova_options.BY_SECTION | {"metrics": metrics}


def _route_options() -> dict[str, cfg.Opt]:
    matchers = sorted(plugins.installed(plugins.MATCHERS).classes)
    return (
        {name: cfg.ListOpt(name) for name in matchers}
        | {name: CheckedOpt(name, types.List(), shard_names) for name in ("shard", "fallback")}
        | {"profile": CheckedOpt("profile", types.String(), profile_name)}
    )
