"""Reads a JSON or JSON Lines file as a sequence of top-level values."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from shardsched.cli.files.formats.input_file import TOO_DEEP_MESSAGE, InputFile, ParsedDocument, list_limit
from shardsched.model import limits
from shardsched.model.errors import InvalidInput, Path, quoted

_SPACE_AND_COMMENTS = re.compile(r"(?:\s++|(?:#|//).*+)*+")  # Comments are allowed only between top-level values.
_SPACE = re.compile(r"[ \t\n]*")
_DELIMITER = re.compile(r"[ \t\n]*([,:\]}]?)[ \t\n]*")
# A string, a bracket, or any other scalar. Commas and colons are not tokens.
_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[{}\[\]]|[^\s,:{}\[\]"]++')
_SYNTAX_HINTS = (
    (re.compile(r"//|/\*|#"), "JSON has no comments; remove it, or use YAML"),
    (re.compile("['\u2018\u2019\u201c\u201d]"), 'JSON takes straight double quotes (")'),
    (re.compile(r"(True|False|None)\b"), "JSON spells these true, false and null"),
    (re.compile(r"\s*\Z"), "the file ends too soon"),
)


class NotJson(InvalidInput):
    """The text is not valid JSON, so it may be in another format."""


class _RepeatedKey(Exception):
    pass


def read_json(source: InputFile) -> Iterator[ParsedDocument]:
    start = _skip(source.text, 0)
    while start < len(source.text):
        parser, line_of = _Parser(source, start), functools.partial(_line_of, source, start)
        try:
            for index, value in enumerate(parser.values()):
                if _is_too_deep(value):
                    raise _structural_error(source, start)
                yield ParsedDocument(value, from_yaml=False, line_of=line_of, first_index=index)
        except json.JSONDecodeError as error:
            raise NotJson(str(source.error_at(error.lineno, _syntax_cause(source, start, error)))) from None
        except (_RepeatedKey, RecursionError, ValueError):
            raise _structural_error(source, start) from None
        start = _skip(source.text, parser.offset)


class _Parser:
    """Parses one top-level value.

    A list is decoded entry by entry if it is the top-level value or is directly under a top-level key. This allows a
    list that is too long to be rejected early.
    """

    def __init__(self, source: InputFile, offset: int) -> None:
        self._source, self._text, self.offset = source, source.text, offset

    def values(self) -> Iterator[Any]:
        """Yield the value. If it is a list, yield each item in a list of its own (see `ParsedDocument`)."""
        if self._is_at("{"):
            yield self._map()
        elif not self._is_at("["):
            yield self._value()
        else:
            index = None
            for index in self._entries("]"):  # noqa: B007
                yield [self._value()]
            if index is None:
                yield []

    def _map(self) -> Any:
        # A map that ends on its first line, as in JSON Lines, is decoded in one call, which is several times faster.
        # That call does not check the length of lists, so it is used only for a line of fewer than `limits.HOSTS`
        # characters. `limits.HOSTS` is the lowest limit on a list's length, so no list in that line can be too long.
        end = self._text.find("\n", self.offset, self.offset + limits.HOSTS)
        if end > 0 and self._text[end - 1] == "}":
            with contextlib.suppress(json.JSONDecodeError):
                value, length = _decode(self._text[self.offset : end])
                self.offset += length
                return value
        pairs = []
        for _ in self._entries("}"):
            if not self._is_at('"'):
                raise json.JSONDecodeError("Expecting property name enclosed in double quotes", self._text, self.offset)
            key = self._value()
            self._delimiter(":")
            pairs.append((key, self._list(key) if self._is_at("[") else self._value()))
        return _reject_repeated_keys(pairs)

    def _list(self, key: str) -> list[Any]:
        maximum, too_long_message = list_limit(key)
        items = []
        for index in self._entries("]"):
            if index == maximum:
                raise self._source.error_at(self._source.line_at(self.offset), too_long_message)
            items.append(self._value())
        return items

    def _entries(self, closing: str) -> Iterator[int]:
        """Yield the index of each entry of the list or map that starts here. The caller must then parse that entry."""
        self.offset = _skip(self._text, self.offset + 1, _SPACE)
        if self._is_at(closing):
            self.offset += 1
            return
        for index in itertools.count():
            yield index
            if self._delimiter(",", closing) == closing:
                return

    def _delimiter(self, *expected: str) -> str:
        """Consume and return the next delimiter, which must be one of `expected`."""
        match = _DELIMITER.match(self._text, self.offset)
        assert match  # The pattern also matches empty text.
        if match[1] not in expected:
            raise json.JSONDecodeError(f"Expecting {expected[0]!r} delimiter", self._text, match.start(1))
        self.offset = match.end()
        return match[1]

    def _value(self) -> Any:
        value, self.offset = _decode(self._text, self.offset)
        return value

    def _is_at(self, character: str) -> bool:
        return self._text.startswith(character, self.offset)


def _skip(text: str, offset: int, pattern: re.Pattern[str] = _SPACE_AND_COMMENTS) -> int:
    gap = pattern.match(text, offset)
    return gap.end() if gap else offset


def _reject_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        raise _RepeatedKey
    return entries


_decode = json.JSONDecoder(object_pairs_hook=_reject_repeated_keys).raw_decode


def _is_too_deep(value: object) -> bool:
    level: list[Any] = [[value]]  # All the lists and maps at one depth.
    for _ in range(limits.NESTING + 1):
        children = (child for parent in level for child in (parent.values() if type(parent) is dict else parent))
        level = [child for child in children if type(child) is dict or type(child) is list]
        if not level:
            return False
    return True


def _syntax_cause(source: InputFile, start: int, error: json.JSONDecodeError) -> str:
    problem = error.msg.removesuffix(" at").removesuffix(" starting")
    cause = f"not valid JSON at column {error.colno}: {problem[0].lower()}{problem[1:]}"
    if source.text.startswith(("]", "}"), error.pos) and source.text[start : error.pos].rstrip().endswith(","):
        return f"{cause}; remove the comma before the closing bracket"
    for pattern, hint in _SYNTAX_HINTS:
        if pattern.match(source.text, error.pos):
            return f"{cause}; {hint}"
    start_line = source.line_at(start)
    return cause if start_line == error.lineno else f"{cause} (in the value that starts on line {start_line})"


def _walk(text: str, start: int) -> Iterator[tuple[list[str | int], int, str]]:
    """Yield the path, offset and first token of the JSON value at `start` and of every value nested in it.

    For an object member, the offset points to its key. The path list is mutated between yields.
    """
    path: list[str | int] = []
    in_object: list[bool] = []  # For each open bracket, True if it starts an object and False if it starts a list.
    key_offset = None
    for match in _TOKEN.finditer(text, start):
        token = match[0]
        if token in ("}", "]"):
            path.pop()
            in_object.pop()
        elif in_object and in_object[-1] and key_offset is None:
            path[-1] = json.loads(token)
            key_offset = match.start()
        else:
            if in_object and not in_object[-1]:
                path[-1] = int(path[-1]) + 1
            yield path, key_offset or match.start(), token
            key_offset = None
            if token in ("{", "["):
                path.append(-1)  # A list's first item increments this to 0. An object's first key replaces it.
                in_object.append(token == "{")
        if not path:
            return


def _line_of(source: InputFile, start: int, target_path: Path) -> int:
    """Return the line of the value at `target_path`, or of its nearest parent that exists."""
    best_offset, matched_steps = start, 0
    for path, offset, _ in _walk(source.text, start):
        is_past_best_match = 0 < len(path) <= matched_steps
        if is_past_best_match or matched_steps == len(target_path):
            break
        if len(path) == matched_steps + 1 and path[-1] == target_path[matched_steps]:
            best_offset, matched_steps = offset, matched_steps + 1
    return source.line_at(best_offset)


def _structural_error(source: InputFile, start: int) -> InvalidInput:
    """Locate a repeated key, deep nesting or a long number. The decoder reports no position for these errors."""
    key_offsets: list[dict[str | int, int]] = []  # For each open bracket, the offset at which each key first appeared.
    for path, offset, token in _walk(source.text, start):
        del key_offsets[len(path) :]
        if path and isinstance(path[-1], str) and (first := key_offsets[-1].setdefault(path[-1], offset)) != offset:
            cause = f"the key {quoted(path[-1])} is given twice (first on line {source.line_at(first)}); keep one"
            return source.error_at(source.line_at(offset), cause)
        if token in ("{", "["):
            if len(path) >= limits.NESTING:
                return source.error_at(source.line_at(offset), TOO_DEEP_MESSAGE)
            key_offsets.append({})
        elif len(token) > limits.NAME_LENGTH and not token.startswith('"'):
            return source.error_at(source.line_at(offset), f"the number {quoted(token)} is too long")
    return source.error_at(source.line_at(start), "a value here cannot be read")
