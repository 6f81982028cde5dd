"""Looks up sections and options by name, and suggests corrections for unknown names."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping

from oslo_config import cfg

from shardsched.conf.opts import database, libraries, named_sections, nova, registry, scheduler
from shardsched.conf.opts.named_sections import PREFIXES, ROUTE_PREFIX
from shardsched.conf.parsing.problems import format_header, mask_password, quote_masked
from shardsched.model import plugins
from shardsched.model.errors import suggestion


class UnknownNameError(Exception):
    """Raised for an unknown section or option. Callers may ignore the error in a shared file, such as nova.conf."""


class Schema:
    """The valid sections and options.

    In `nova_mode`, nova.conf's scheduling options are valid too. `auth_sections` are the sections that keystoneauth's
    `auth_section` options refer to.
    """

    def __init__(self, *, nova_mode: bool, auth_sections: Collection[str]) -> None:
        # In Nova mode, any unknown filter or weigher is accepted here as a possible out-of-tree class. Whether such a
        # class can exist depends on other options, so `conf/nova/out_of_tree.py` checks the names later.
        may_be_out_of_tree = (lambda _: True) if nova_mode else None
        self._fixed_sections = registry.get_opts_by_section()
        self._fixed_sections["filter_scheduler"] = scheduler.get_filter_scheduler_opts(may_be_out_of_tree)
        self._named_sections = {
            named_sections.SHARD_PREFIX: scheduler.get_shard_opts(may_be_out_of_tree),
            named_sections.ROUTE_PREFIX: named_sections.get_route_opts(),
            named_sections.PROFILE_PREFIX: scheduler.get_profile_opts(may_be_out_of_tree),
            named_sections.QUOTA_PREFIX: named_sections.QUOTA_OPTS,
            named_sections.RUNTIME_CLASS_PREFIX: named_sections.RUNTIME_CLASS_OPTS,
        }
        opts, prefix = self._fixed_sections["filter_scheduler"], nova.METRICS_PREFIX
        metrics_opts = {name.removeprefix(prefix): opt for name, opt in opts.items() if name.startswith(prefix)}
        self._nova_sections = nova.OPTS_BY_SECTION | {"metrics": metrics_opts} if nova_mode else {}
        self._keystoneauth_sections = {*nova.KEYSTONEAUTH_SECTIONS, *auth_sections} if nova_mode else set()

    def find_section(self, header: str) -> str:
        """Return the section's lookup key. Raises UnknownNameError, or ValueError for a bad name after a prefix."""
        if header == "DEFAULT":
            return header
        kind, colon, name = (part.strip() for part in header.partition(":"))
        if name and (prefix := f"{kind.lower()}:") in PREFIXES:
            return named_sections.normalize_section_name(prefix, name)
        section = f"{kind}{colon}{name}".lower()
        known_sections = {*self._fixed_sections, *self._nova_sections, *self._keystoneauth_sections}
        if section in known_sections or section in libraries.get_messaging_opts():
            return section
        raise UnknownNameError(f"unknown section {quote_masked(header)}{self._suggest_section(mask_password(header))}")

    def find_opt(self, section: str, key: str) -> cfg.Opt:
        """Return the option. Its `dest` differs from `key` if `key` is a deprecated name. Raises UnknownNameError."""
        for opts in self._iter_opt_tables(section):
            if key in opts:
                return opts[key]
        if section in self._keystoneauth_sections and re.fullmatch(r"\w[\w-]*", key):
            return cfg.StrOpt(key, secret=True)
        for opts in self._iter_opt_tables(section):
            for opt in opts.values():
                if any(deprecated.name == key for deprecated in opt.deprecated_opts):
                    return opt
        if section.startswith(ROUTE_PREFIX) and (error := plugins.installed(plugins.MATCHERS).broken.get(key)):
            raise UnknownNameError(f"the matcher {key} failed to load ({' '.join(error.split())}); fix or remove it")
        hint = self._suggest_option(section, key)
        raise UnknownNameError(f"unknown option {quote_masked(key)} in {format_header(section)}{hint}")

    def _iter_opt_tables(self, section: str) -> Iterator[Mapping[str, cfg.Opt]]:
        """Yield the section's options, as tables keyed by option name.

        shardsched's own tables come first, so that looking up one of their options does not import a library.
        """
        kind, colon, _ = section.partition(":")
        if colon:
            yield self._named_sections.get(kind + colon, {})
            return
        yield self._fixed_sections.get(section, {})
        yield self._nova_sections.get(section, {})
        if section == "database" or section in database.NOVA_MODE_SECTIONS:
            yield database.DATABASE_OPTS
            yield database.OSLO_DB_OPTS
        if section == "DEFAULT":
            yield libraries.get_log_opts()
        yield libraries.get_messaging_opts().get(section, {})

    def _suggest_section(self, header: str) -> str:
        # A user may type another separator instead of the colon. Split at the first separator, but not at the
        # underscore of `runtime_class`.
        kind, name = [*re.split(r"(?<!runtime)[\s:._-]+", header, maxsplit=1), ""][:2]
        # Choose the closest prefix before appending `name`. With the same long name appended to each prefix, every
        # candidate would look similar to the header.
        prefixes = difflib.get_close_matches(f"{kind[:80].lower()}:", PREFIXES, n=1)
        candidates = [*self._fixed_sections, *libraries.get_messaging_opts()]
        hint = suggestion(header, candidates + [prefix + (name or "NAME") for prefix in prefixes])
        prefixed_sections = "shard:NAME, route:NAME, profile:NAME, runtime_class:NAME and quota:PROJECT"
        return hint or f"; the sections are {', '.join(self._fixed_sections)}, {prefixed_sections}"

    def _suggest_option(self, section: str, key: str) -> str:
        names = [name for opts in self._iter_opt_tables(section) for name in opts]
        if key.lower() not in names:
            for other_section in (*self._fixed_sections, *libraries.get_messaging_opts(), f"{ROUTE_PREFIX}NAME"):
                if any(key in opts for opts in self._iter_opt_tables(other_section)):
                    return f"; move it to [{other_section}]"
        return suggestion(key, names) or (f"; the options are {', '.join(names)}" if len(names) < 15 else "; remove it")


def is_misspelled_section(header: str) -> bool:
    """Return whether an unknown section in nova.conf is probably a misspelling of one that shardsched reads."""
    kind, colon, _ = header.lower().partition(":")
    candidates = ("shard", "route", "profile") if colon else (*nova.SHARDSCHED_SECTIONS, "filter_scheduler")
    return bool(difflib.get_close_matches(kind[:80], candidates, cutoff=0.85))
