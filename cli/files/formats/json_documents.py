"""Reads a JSON or JSON Lines file as a sequence of top-level values."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from shardsched.cli.files.formats.input_file import TOO_DEEP, Document, InputFile
from shardsched.model import limits
from shardsched.model.errors import InvalidInput, Path, quoted

_BETWEEN_VALUES = re.compile(r"(?:\s++|(?:#|//).*+)*+")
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


def read_json(source: InputFile) -> Iterator[Document]:
    decoder = json.JSONDecoder(object_pairs_hook=_reject_repeated_keys)
    start = _skip(source.text, 0)
    while start < len(source.text):
        try:
            value, end = decoder.raw_decode(source.text, start)
        except json.JSONDecodeError as error:
            raise NotJson(str(source.error_at(error.lineno, _syntax_cause(source, start, error)))) from None
        except (_RepeatedKey, RecursionError, ValueError):
            raise _structural_error(source, start) from None
        if _is_too_deep(value):
            raise _structural_error(source, start)
        yield Document(value, False, functools.partial(_line_of, source, start))
        start = _skip(source.text, end)


def _skip(text: str, offset: int) -> int:
    gap = _BETWEEN_VALUES.match(text, offset)
    return gap.end() if gap else offset


def _reject_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        raise _RepeatedKey
    return entries


def _is_too_deep(value: object) -> bool:
    level: list[Any] = [[value]]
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
    in_object: list[bool] = []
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
                path.append(-1)
                in_object.append(token == "{")
        if not path:
            return


def _line_of(source: InputFile, start: int, target_path: Path) -> int:
    best_offset, depth = start, 0
    for path, offset, _ in _walk(source.text, start):
        if 0 < len(path) <= depth or depth == len(target_path):
            break
        if len(path) == depth + 1 and path[-1] == target_path[depth]:
            best_offset, depth = offset, depth + 1
    return source.line_at(best_offset)


def _structural_error(source: InputFile, start: int) -> InvalidInput:
    """Locate a repeated key, deep nesting or a long number. The decoder reports no position for these errors."""
    siblings: list[dict[str | int, int]] = []
    for path, offset, token in _walk(source.text, start):
        del siblings[len(path) :]
        if path and isinstance(path[-1], str) and (first := siblings[-1].setdefault(path[-1], offset)) != offset:
            cause = f"the key {quoted(path[-1])} is given twice (first on line {source.line_at(first)}); keep one"
            return source.error_at(source.line_at(offset), cause)
        if token in ("{", "["):
            if len(path) >= limits.NESTING:
                return source.error_at(source.line_at(offset), TOO_DEEP)
            siblings.append({})
        elif len(token) > limits.NAME_LENGTH and not token.startswith('"'):
            return source.error_at(source.line_at(offset), f"the number {quoted(token)} is too long")
    return source.error_at(source.line_at(start), "a value here cannot be read")
