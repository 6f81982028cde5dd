"""Read oslo's INI format as people and their editors write it.

oslo.config's own parser keeps no line numbers, stops at a byte-order mark, quotes lines that hold passwords,
and takes a trailing comment or an indented option for part of a value.
"""

import re
from dataclasses import dataclass, field, replace

from shardsched.conf.encodings import encoding_of
from shardsched.conf.parsing.problems import Place, Problem

_NEWLINE = re.compile(r"\r*\n|\r")
_HEADER = re.compile(r"\[([^\[\]]*)\]\s*([#;].*)?")
_ASSIGNMENT = re.compile(r"([\w.-]+)\s*(?:=|:(?!//))(.*)")
_PLAINLY_ASSIGNMENT = re.compile(r"[\w.-]+(\s*=|:\s)")
_QUOTED = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)')\s*([#;].*)?""")
_COMMENT = re.compile(r"\s[#;]")
_UNDECODED = re.compile("[\udc80-\udcff]")
_CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f]")
_MOST_UNREADABLE_LINES = 20


@dataclass(frozen=True)
class Entry:
    """One `key = text`. The text may hold a password, so it stays out of `repr`."""

    key: str
    text: str = field(repr=False)
    place: Place


@dataclass
class Block:
    """One `[header]` and the entries under it."""

    header: str
    place: Place
    entries: list[Entry] = field(default_factory=list)


def parse(data: bytes, file: str, problems: list[Problem]) -> list[Block]:
    try:
        text = _decode(data)
    except UnicodeError:
        problems.append(Place(file).error("this is not a text file; save it as UTF-8"))
        return []
    parser = _Parser()
    unreadable = 0
    for number, line in enumerate(_NEWLINE.split(text), start=1):
        place = Place(file, number)
        try:
            # Joining files with `cat` leaves byte-order marks in the middle.
            parser.take(line.lstrip("\ufeff"), place)
        except ValueError as fault:
            problems.append(place.error(str(fault)))
            unreadable += 1
            if unreadable == _MOST_UNREADABLE_LINES:
                problems.append(place.error("too many lines are unreadable; is this a configuration file?"))
                break
    return parser.blocks


def _decode(data: bytes) -> str:
    encoding = encoding_of(data)
    # A stray byte in a comment is harmless, so it is refused only where it is used.
    return data.decode(encoding, "surrogateescape" if encoding == "utf-8" else "strict").removeprefix("\ufeff")


class _Parser:
    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._entries: list[Entry] | None = None
        # The indent of the last option, for as long as deeper lines can continue its value.
        self._open_indent: int | None = None

    def take(self, line: str, place: Place) -> None:
        content = line.strip()
        indent = len(line) - len(line.lstrip())
        if not content:
            self._open_indent = None
        elif content.startswith(("#", ";")):
            pass
        elif self._entries and self._continues(self._entries[-1], content, indent):
            last = self._entries[-1]
            self._entries[-1] = replace(last, text=f"{last.text}\n{_value(content)}".strip())
        elif content.startswith("["):
            self._start_block(content, place)
        else:
            self._start_entry(content, indent, place)

    def _continues(self, last: Entry, content: str, indent: int) -> bool:
        if self._open_indent is None or indent <= self._open_indent:
            return False
        if last.text.endswith(",") and not re.match(r"[\w.-]+\s+=\s", content):
            return True
        if _HEADER.fullmatch(content):
            return False
        if not _PLAINLY_ASSIGNMENT.match(content):
            return True
        if re.match(r"[\w.-]+(\s+=|:)", content):
            return False
        if not last.text:
            return True
        if "=" in last.text:
            raise ValueError(
                f"this indented line could be an option or more of {last.key}; "
                "remove the indent, or end the line above with a comma"
            )
        return False

    def _start_block(self, content: str, place: Place) -> None:
        # Entries under an unreadable header go nowhere, rather than into the section before it.
        self._entries, self._open_indent = [], None
        header = _HEADER.fullmatch(content)
        if not header or not header[1].strip():
            raise ValueError("expected a section header such as [router], alone on its line")
        self.blocks.append(Block(_checked(header[1].strip()), place, self._entries))

    def _start_entry(self, content: str, indent: int, place: Place) -> None:
        self._open_indent = None
        assignment = _ASSIGNMENT.fullmatch(content)
        if not assignment:
            _checked(content)
            raise ValueError("expected `option = value`, a [section] or a # comment; indent a value's further lines")
        if self._entries is None:
            raise ValueError(f"{assignment[1][:80]} stands before any section; put a header such as [DEFAULT] above it")
        self._entries.append(Entry(assignment[1], _value(assignment[2]), place))
        self._open_indent = indent


def _value(text: str) -> str:
    if quoted := _QUOTED.fullmatch(text):
        return _checked(quoted[1] or quoted[2] or "")
    return _checked(_COMMENT.split(text, maxsplit=1)[0].strip())


def _checked(text: str) -> str:
    if _UNDECODED.search(text):
        raise ValueError("this line is not valid UTF-8; save the file as UTF-8")
    if _CONTROL.search(text):
        raise ValueError("this line has a control character; retype it")
    return text
