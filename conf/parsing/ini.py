"""Parses INI files with oslo.config's parser, adding line numbers and a more lenient syntax.

On its own, oslo.config fails on a byte-order mark, stops at the first error, prints lines that contain passwords,
and reads an inline comment or an indented option as part of a value.
"""

import re
from dataclasses import dataclass, field

from oslo_config import iniparser

from shardsched.conf.parsing.encodings import encoding_of
from shardsched.conf.parsing.problems import Location, Problem

_HEADER = re.compile(r"\[([^\[\]]*)\]\s*([#;].*)?")
_ASSIGNMENT = re.compile(r"([\w.-]+)\s*(?:=|:(?!//))(.*)")
_QUOTED_VALUE = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)')\s*([#;].*)?""")
_MAX_SYNTAX_ERRORS = 20


@dataclass
class Entry:
    """One `key = text` assignment."""

    key: str
    text: str = field(repr=False)  # The text may contain a password.
    location: Location


@dataclass
class Block:
    """One `[header]` and the entries under it. A section can consist of several blocks."""

    header: str
    location: Location
    entries: list[Entry] = field(default_factory=list)


def parse_strict(data: bytes, file: str) -> list[Block] | None:
    """Parse a file exactly as Nova would. Return None if Nova could not parse it."""
    parser = _StrictParser(file)
    try:
        parser.parse_lines(re.split(r"\r\n?|\n", data.decode()))
    except (ValueError, iniparser.ParseError):
        return None
    return parser.blocks


def parse_lenient(data: bytes, file: str, problems: list[Problem]) -> list[Block]:
    """Parse one of shardsched's own files, and add its syntax errors to `problems`."""
    encoding = encoding_of(data)
    try:
        # An invalid byte in a comment is harmless, so _validate_characters rejects it only in names and values.
        text = data.decode(encoding, "surrogateescape" if encoding == "utf-8" else "strict")
    except UnicodeError:
        problems.append(Location(file).error("this is not a text file; save it as UTF-8"))
        return []
    parser, error_count = _LenientParser(file), 0
    for number, line in enumerate(re.split(r"\r*\n|\r", text), start=1):
        try:
            # Concatenated files can have a byte-order mark at the start of any line.
            parser.parse_line(number, line.lstrip("\ufeff"))
        except ValueError as error:
            location = Location(file, number)
            problems.append(location.error(str(error)))
            error_count += 1
            if error_count == _MAX_SYNTAX_ERRORS:
                problems.append(location.error("too many syntax errors; is this a configuration file?"))
                break
    return [block for block in parser.blocks if block.header]


class _StrictParser(iniparser.BaseParser):
    """oslo.config's parser, extended to record the line number of each section and option."""

    def __init__(self, file: str) -> None:
        self._file = file
        self.blocks: list[Block] = []

    def parse_lines(self, lines: list[str], first_number: int = 1) -> None:
        self.lineno = first_number - 1
        # `assignment` computes a line number by counting back from the line after the value. The extra blank line
        # ensures that the last value is followed by a line too.
        self.parse([*lines, ""])

    def new_section(self, section: str) -> None:
        self.blocks.append(Block(section, Location(self._file, self.lineno)))

    def assignment(self, key: str, value: list[str]) -> None:
        if not self.blocks:
            raise ValueError(f"{key[:80]} comes before any section; put a header such as [DEFAULT] above it")
        self.blocks[-1].entries.append(Entry(key, "\n".join(value), Location(self._file, self.lineno - len(value))))


class _LenientParser(_StrictParser):
    """A parser that also accepts inline comments and indented options."""

    # The indent of the last option, or None if no further line can continue its value.
    _option_indent: int | None = None

    def parse_line(self, number: int, line: str) -> None:
        content, indent = line.strip(), len(line) - len(line.lstrip())
        if content.startswith(("#", ";")):
            return
        if content and self._option_indent is not None and indent > self._option_indent:
            entry = self.blocks[-1].entries[-1]
            if _is_continuation(entry, content):
                entry.text = f"{entry.text}\n{_strip_comment(content)}".strip()
                return
        self._option_indent = None
        if content.startswith("["):
            # If the header is invalid, the options below it go into this unnamed block, not into the previous section.
            self.new_section("")
        if content:
            self.parse_lines([_to_strict_syntax(content)], number)
            self._option_indent = indent if self.blocks[-1].entries else None


def _is_continuation(entry: Entry, line: str) -> bool:
    """Return whether an indented line continues the value of `entry`, rather than starting an option or section."""
    # After a trailing comma, only a line of the form `name = value` starts a new option.
    if entry.text.endswith(",") and not re.match(r"[\w.-]+\s+=\s", line):
        return True
    # Otherwise a header, `name =` or `name: ` ends the value.
    if _HEADER.fullmatch(line) or re.match(r"[\w.-]+(\s+=|:\s)", line):
        return False
    if not entry.text or not re.match(r"[\w.-]+=", line):
        return True
    # The line has the form `name=value`. It is ambiguous if the value above also has "=". Otherwise it is a new option.
    if "=" in entry.text:
        raise ValueError(
            f"this indented line could be a new option or a continuation of {entry.key}; "
            "remove the indent, or end the line above with a comma"
        )
    return False


def _to_strict_syntax(line: str) -> str:
    """Rewrite a header or an assignment without the padding and comments that oslo.config would misread."""
    if line.startswith("["):
        if not (header := _HEADER.fullmatch(line)) or not header[1].strip():
            raise ValueError("expected a section header such as [router], alone on its line")
        return f"[{_validate_characters(header[1].strip())}]"
    if not (assignment := _ASSIGNMENT.fullmatch(line)):
        _validate_characters(line)
        raise ValueError("expected `option = value`, a [section] or a # comment; indent a line that continues a value")
    return f'{assignment[1]} = "{_strip_comment(assignment[2])}"'


def _strip_comment(text: str) -> str:
    """Return a value without its inline comment and its enclosing quotes."""
    if quoted := _QUOTED_VALUE.fullmatch(text):
        return _validate_characters(quoted[1] or quoted[2] or "")
    return _validate_characters(re.split(r"\s[#;]", text, maxsplit=1)[0].strip())


def _validate_characters(text: str) -> str:
    # Decoding with `surrogateescape` has turned each invalid byte into a character in this range.
    if re.search("[\udc80-\udcff]", text):
        raise ValueError("this line is not valid UTF-8; save the file as UTF-8")
    if re.search("[\x00-\x08\x0a-\x1f\x7f-\x9f]", text):
        raise ValueError("this line has a control character; retype it")
    return text
