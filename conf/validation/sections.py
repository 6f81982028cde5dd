"""Merges all configuration sources into sections that have one validated value for each option."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from oslo_config import cfg

from shardsched.conf.opts import nova
from shardsched.conf.parsing import values
from shardsched.conf.parsing.ini import Block, Entry
from shardsched.conf.parsing.problems import Location, Problem, format_header
from shardsched.conf.validation.old_names import renamed_blocks
from shardsched.conf.validation.references import ReferenceExpander
from shardsched.conf.validation.removed_options import describe_removal
from shardsched.conf.validation.schema import Schema, UnknownNameError, is_misspelled_section


@dataclass
class Section:
    """One section, merged from all the files that set it. `location` is that of its first header."""

    location: Location = field(default_factory=Location)
    values: dict[str, Any] = field(default_factory=dict, repr=False)  # Only the options whose values are valid.
    locations: dict[str, Location] = field(default_factory=dict)  # Every option that is set, valid or not.

    def with_defaults(self, opts: Mapping[str, cfg.Opt]) -> dict[str, Any]:
        return {name: values.get_default(opt) for name, opt in opts.items()} | self.values


class Sections(defaultdict[str, Section]):
    """The merged sections by name. Indexing with the name of a missing section gives an empty one."""

    def with_prefix(self, prefix: str) -> dict[str, Section]:
        """Return the sections whose name starts with `prefix`, keyed by the rest of the name."""
        return {name.removeprefix(prefix): section for name, section in self.items() if name.startswith(prefix)}


@dataclass(frozen=True)
class _Assignment:
    """A `key = text` entry, with the option that it sets."""

    section: str
    opt: cfg.Opt
    entry: Entry
    from_nova: bool  # True if the entry is part of Nova's configuration, which other Nova services read too.

    @property
    def label(self) -> str:
        return f"{format_header(self.section)} {self.opt.dest}"


def merge_blocks(
    blocks: Sequence[Block], hostname: str, problems: list[Problem], nova_files: Collection[str] | None
) -> Sections:
    """Merge the blocks (each a `[header]` with its entries). Later blocks take precedence.

    An overridden value is validated too, unless it is in one of Nova's files.

    `hostname` is the default for `$host`. `nova_files` is None outside Nova mode. In Nova's files, the sections and
    options of other Nova services are ignored.
    """
    schema = Schema(nova_mode=nova_files is not None, auth_sections=_find_auth_sections(blocks))
    sections = Sections(Section)
    assignments: list[_Assignment] = []
    texts = {("DEFAULT", "host"): hostname}  # The text that a `$name` reference expands to, by section and option.
    nova_blocks = (block for block in blocks if block.location.file in (nova_files or ()))
    for block in (*renamed_blocks(nova_blocks), *blocks):
        location, from_nova = block.location, False
        if nova_files is not None:
            in_nova_source = location.file in nova_files or location.in_environment
            from_nova = in_nova_source and not nova.is_shardsched_section(block.header)
            # In Nova mode a value can refer to any option, even an option that shardsched does not know.
            header = block.header if block.header == "DEFAULT" else block.header.lower()
            texts |= {(header, entry.key): entry.text for entry in block.entries}
        try:
            name = schema.find_section(block.header)
        except UnknownNameError as error:
            # An unknown section is allowed in the environment, where other OpenStack programs also set `OS_` variables.
            # It is allowed in Nova's files too, unless it looks like a misspelling of a known section.
            if not location.in_environment and (not from_nova or is_misspelled_section(block.header)):
                problems.append(location.error(str(error)))
        except ValueError as error:
            problems.append(location.error(str(error)))
        else:
            sections.setdefault(name, Section(location))
            assignments += _match_entries(schema, name, block.entries, problems, from_nova=from_nova)
    problems += _find_duplicates([assignment for assignment in assignments if not assignment.from_nova])
    last_assignments = {(assignment.section, assignment.opt.dest): assignment for assignment in assignments}
    texts |= {key: assignment.entry.text for key, assignment in last_assignments.items()}
    expander = ReferenceExpander(schema, texts)
    for assignment in assignments:
        last = last_assignments[assignment.section, assignment.opt.dest]
        # Overridden nova.conf values are skipped, so that shardsched's own file can replace an unsupported value.
        if not assignment.from_nova or last is assignment or (assignment.opt.multi and last.from_nova):
            problems += _parse_into_section(assignment, expander, sections[assignment.section])
    return sections


def _find_auth_sections(blocks: Sequence[Block]) -> set[str]:
    blocks = [block for block in blocks if block.header.lower() in nova.KEYSTONEAUTH_SECTIONS]
    return {entry.text.lower() for block in blocks for entry in block.entries if entry.key == "auth_section"}


def _match_entries(
    schema: Schema, section: str, entries: list[Entry], problems: list[Problem], *, from_nova: bool
) -> Iterator[_Assignment]:
    """Pair each entry with its option, and report unknown and deprecated names."""
    for entry in entries:
        try:
            opt = schema.find_opt(section, entry.key)
        except UnknownNameError as error:
            removal_message = describe_removal(section, entry.key) if from_nova or section != "DEFAULT" else None
            is_for_another_service = from_nova and section not in nova.SCHEDULING_SECTIONS
            if removal_message or not is_for_another_service:
                report = entry.location.warning if entry.location.in_environment or from_nova else entry.location.error
                problems.append(report(removal_message or str(error)))
            continue
        if not from_nova and any(deprecated.name == entry.key != opt.dest for deprecated in opt.deprecated_opts):
            problems.append(entry.location.warning(f"{entry.key} is deprecated; write {opt.dest}"))
        yield _Assignment(section, opt, entry, from_nova)


def _find_duplicates(assignments: list[_Assignment]) -> Iterator[Problem]:
    """Report options that are set twice in one file: as an error if the values differ, otherwise as a warning."""
    first_entries: dict[tuple[str | None, str, str], Entry] = {}
    for assignment in assignments:
        location = assignment.entry.location
        first = first_entries.setdefault((location.file, assignment.section, assignment.opt.dest), assignment.entry)
        if first.location != location and not assignment.opt.multi:
            report = location.warning if first.text == assignment.entry.text else location.error
            yield report(f"{assignment.label} is already set on line {first.location.line}; keep one of the two")


def _parse_into_section(assignment: _Assignment, expander: ReferenceExpander, section: Section) -> Iterator[Problem]:
    opt, location = assignment.opt, assignment.entry.location
    section.locations[opt.dest] = location
    try:
        value = values.parse(opt, expander.expand(assignment.section, assignment.entry.text, opt.secret))
    except ValueError as error:
        yield location.error(f"{assignment.label}: {error}")
        return
    if value is None and opt.secret and not assignment.from_nova:
        # An empty database or broker URL probably comes from an unfilled template. Without a warning, the service
        # would silently use the default URL.
        yield location.warning(f"{assignment.label} is empty, so it counts as unset; set or remove it")
    section.values[opt.dest] = (*section.values.get(opt.dest, ()), value) if opt.multi else value
