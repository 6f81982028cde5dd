"""Merge what the sources say into one checked value for each option."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from oslo_config import cfg

from shardsched.conf.nova.files import is_own_section
from shardsched.conf.nova.options import SCHEDULING_SECTIONS, SERVICE_SECTIONS
from shardsched.conf.parsing import values
from shardsched.conf.parsing.ini import Block, Entry
from shardsched.conf.parsing.problems import Place, Problem, names_a_secret, without_password
from shardsched.conf.parsing.schema import Schema, Unknown, bracketed, resembles_ours

_REFERENCE = re.compile(r"\\\$|\$\$|\$([a-z_]\w*)|\$\{([a-z_][\w.]*)\}", re.ASCII | re.IGNORECASE)
_DEEPEST_REFERENCE = 4
_MAY_HOLD_SECRET = re.compile("key|connection|url")


@dataclass
class Section:
    """`places` has every option that was written, and `values` those of them that are valid."""

    place: Place = field(default_factory=Place)
    values: dict[str, Any] = field(default_factory=dict, repr=False)
    places: dict[str, Place] = field(default_factory=dict)


@dataclass(frozen=True)
class _Written:
    section: str
    opt: cfg.Opt
    entry: Entry
    is_novas: bool


def merge(
    blocks: Sequence[Block], machine: str, problems: list[Problem], nova_files: Collection[str] | None = None
) -> dict[str, Section]:
    """The later wins, but a value that loses is checked too. `machine` is what `$host` means while it is unset.

    `nova_files` is given in Nova mode. What those files hold for Nova's other services is left alone.
    """
    schema = Schema(nova_mode=nova_files is not None, auth_sections=_auth_sections(blocks))
    sections: dict[str, Section] = {}
    written: list[_Written] = []
    for block in blocks:
        is_novas = nova_files is not None and (block.place.file in nova_files or block.place.in_environment)
        is_novas = is_novas and not is_own_section(block.header)
        try:
            name = schema.section(block.header)
        except Unknown as unknown:
            # Other OpenStack programs keep their variables in the same environment.
            if not block.place.in_environment and (not is_novas or resembles_ours(block.header)):
                problems.append(block.place.error(str(unknown)))
        except ValueError as fault:
            problems.append(block.place.error(str(fault)))
        else:
            sections.setdefault(name, Section(block.place))
            written += _recognise(schema, name, block.entries, problems, is_novas=is_novas)
    _check_repeats([item for item in written if not item.is_novas], problems)
    references = _References(schema, written, machine, () if nova_files is None else blocks)
    # Nova never reads a value that a later one replaces, so our file can set aside what we could not honour.
    last = {(item.section, item.opt.dest): item for item in written}
    for item in written:
        winner = last[item.section, item.opt.dest]
        if not item.is_novas or winner is item or (item.opt.multi and winner.is_novas):
            _store(item, references, sections[item.section], problems)
    return sections


def _auth_sections(blocks: Sequence[Block]) -> set[str]:
    services = [block for block in blocks if block.header.lower() in SERVICE_SECTIONS]
    return {entry.text.lower() for block in services for entry in block.entries if entry.key == "auth_section"}


def _recognise(
    schema: Schema, section: str, entries: list[Entry], problems: list[Problem], *, is_novas: bool
) -> list[_Written]:
    known = []
    for entry in entries:
        try:
            opt = schema.option(section, entry.key)
        except Unknown as unknown:
            if not is_novas or section in SCHEDULING_SECTIONS:
                report = entry.place.warning if entry.place.in_environment or is_novas else entry.place.error
                problems.append(report(str(unknown)))
            continue
        if not is_novas and any(old.name == entry.key != opt.dest for old in opt.deprecated_opts):
            problems.append(entry.place.warning(f"{entry.key} is an old name; write {opt.dest}"))
        known.append(_Written(section, opt, entry, is_novas))
    return known


def _check_repeats(written: list[_Written], problems: list[Problem]) -> None:
    seen: dict[tuple[str | None, str, str], Entry] = {}
    for item in written:
        place = item.entry.place
        first = seen.setdefault((place.file, item.section, item.opt.dest), item.entry)
        if first.place != place and not item.opt.multi:
            report = place.warning if first.text == item.entry.text else place.error
            where = f"{bracketed(item.section)} {item.opt.dest}"
            problems.append(report(f"{where} is already set on line {first.place.line}; keep one of the two"))


def _store(item: _Written, references: "_References", section: Section, problems: list[Problem]) -> None:
    name, place = item.opt.dest, item.entry.place
    where = f"{bracketed(item.section)} {name}"
    section.places[name] = place
    try:
        value = values.parse(item.opt, references.expand(item.section, item.entry.text, item.opt.secret))
    except ValueError as fault:
        problems.append(place.error(f"{where}: {fault}"))
        return
    if value is None and item.opt.secret and not item.is_novas:
        # Most likely a template that was not filled in, and the default is quite another database or broker.
        problems.append(place.warning(f"{where} is empty, so it counts as unset; give a value or remove it"))
    section.values[name] = (*section.values.get(name, ()), value) if item.opt.multi else value


class _References:
    """oslo's `$option` and `${section.option}`, with `$$` or `\\$` for a dollar sign."""

    def __init__(self, schema: Schema, written: list[_Written], machine: str, foreign: Sequence[Block]) -> None:
        """Any option of the `foreign` blocks can be referred to, such as Nova's `$my_ip`."""
        self._schema = schema
        self._foreign = {
            (block.header if block.header == "DEFAULT" else block.header.lower(), entry.key): entry.text
            for block in foreign
            for entry in block.entries
        }
        ours = {(item.section, item.opt.dest): item.entry.text for item in written}
        self._texts = {("DEFAULT", "host"): machine} | self._foreign | ours

    def expand(self, section: str, text: str, secret: bool, depth: int = 0) -> str:
        def replacement(reference: re.Match[str]) -> str:
            if not (name := reference[1] or reference[2]):
                return "$"
            if depth == _DEEPEST_REFERENCE:
                raise ValueError("its $ references go round in a circle or too deep; write the value out")
            home, opt = self._find(section, name, private=secret or without_password(text) != text)
            if opt.secret and not secret:
                raise ValueError(f"${name} may hold a password, so it cannot be used here")
            fallback = "" if opt.default is None else str(opt.default)
            return self.expand(home, self._texts.get((home, opt.dest), fallback), secret, depth + 1)

        return _REFERENCE.sub(replacement, text)

    def _find(self, section: str, name: str, *, private: bool) -> tuple[str, cfg.Opt]:
        named_section, _, key = name.rpartition(".")
        for home in [named_section] if named_section else [section, "DEFAULT"]:
            try:
                opt = self._schema.option(home, key)
            except Unknown:
                if (home, key) in self._foreign:
                    return home, cfg.StrOpt(key, secret=names_a_secret(key) or bool(_MAY_HOLD_SECRET.search(key)))
            else:
                # keystoneauth's sections take any name, so there only what is written exists.
                if home not in SERVICE_SECTIONS or (home, key) in self._texts:
                    return home, opt
        what = "a $ in the value" if private else f"${name[:80]}"
        raise ValueError(f"{what} is read as the name of an option, and there is none; write $$ for a dollar sign")
