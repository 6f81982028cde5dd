"""Merge what the sources say into one checked value for each option."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from oslo_config import cfg

from shardsched.conf import values
from shardsched.conf.ini import Block, Entry
from shardsched.conf.problems import Place, Problem, without_password
from shardsched.conf.schema import Schema, Unknown, bracketed

_REFERENCE = re.compile(r"\\\$|\$\$|\$([a-z_]\w*)|\$\{([a-z_][\w.]*)\}", re.ASCII | re.IGNORECASE)
_DEEPEST_REFERENCE = 4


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


def merge(blocks: Iterable[Block], machine: str, problems: list[Problem]) -> dict[str, Section]:
    """The later wins, but a value that loses is checked too. `machine` is what `$host` means while it is unset."""
    schema = Schema()
    sections: dict[str, Section] = {}
    written: list[_Written] = []
    for block in blocks:
        try:
            name = schema.section(block.header)
        except Unknown as unknown:
            # Other OpenStack programs keep their variables in the same environment.
            if not block.place.in_environment:
                problems.append(block.place.error(str(unknown)))
        except ValueError as fault:
            problems.append(block.place.error(str(fault)))
        else:
            sections.setdefault(name, Section(block.place))
            written += _recognise(schema, name, block.entries, problems)
    _check_repeats(written, problems)
    references = _References(schema, written, machine)
    for item in written:
        _store(item, references, sections[item.section], problems)
    return sections


def _recognise(schema: Schema, section: str, entries: list[Entry], problems: list[Problem]) -> list[_Written]:
    known = []
    for entry in entries:
        try:
            opt = schema.option(section, entry.key)
        except Unknown as unknown:
            report = entry.place.warning if entry.place.in_environment else entry.place.error
            problems.append(report(str(unknown)))
            continue
        if opt.dest != entry.key.replace("-", "_"):
            problems.append(entry.place.warning(f"{entry.key} is an old name; write {opt.dest}"))
        known.append(_Written(section, opt, entry))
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
    if value is None and item.opt.secret:
        # Most likely a template that was not filled in, and the default is quite another database or broker.
        problems.append(place.warning(f"{where} is empty, so it counts as unset; give a value or remove it"))
    section.values[name] = (*section.values.get(name, ()), value) if item.opt.multi else value


class _References:
    """oslo's `$option` and `${section.option}`, with `$$` or `\\$` for a dollar sign."""

    def __init__(self, schema: Schema, written: list[_Written], machine: str) -> None:
        self._schema = schema
        self._texts = {("DEFAULT", "host"): machine} | {(w.section, w.opt.dest): w.entry.text for w in written}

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
                return home, self._schema.option(home, key)
            except Unknown:
                continue
        what = "a $ in the value" if private else f"${name[:80]}"
        raise ValueError(f"{what} is read as the name of an option, and there is none; write $$ for a dollar sign")
