"""Reads a file as text with normalized encoding and line endings, and creates errors that name a line in it."""

import os
import pathlib
import re
import sys
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

from shardsched.conf.parsing.encodings import encoding_of
from shardsched.model import limits
from shardsched.model.errors import InvalidInput, Path

STDIN = "-"
TOO_DEEP_MESSAGE = f"more than {limits.NESTING} levels of nesting"

_MARKDOWN_FENCE = re.compile(r"\s*+```")
# The first bytes of some binary formats (zip and old Excel; gzip, xz and zstd), with the error message for each group.
_BINARY_SIGNATURES = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "is a spreadsheet or an archive, not text; save it as CSV (UTF-8)",
    (b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "is compressed; unpack it first",
}


class InputFile(NamedTuple):
    """A file's name and text. The text has no byte order mark, and its lines end in a single line feed."""

    name: str
    text: str

    @property
    def suffix(self) -> str:
        return pathlib.PurePath(self.name).suffix.lower()

    def line_at(self, offset: int) -> int:
        return self.text.count("\n", 0, offset) + 1

    def error_at(self, line: int, cause: object) -> InvalidInput:
        return InvalidInput(f"{self.name}, line {line}: {cause}")


class ParsedDocument(NamedTuple):
    """One top-level value of a JSON or YAML file.

    A top-level list is split into one document for each item, so that a huge list is rejected at its first invalid
    item. The `value` of such a document is a list that has only that item.
    """

    value: Any
    from_yaml: bool  # True for YAML. Its unquoted scalars get their types later, from the fields that they fill.
    # Returns the line number of the value at a key path, or of the value's nearest existing parent.
    # Line numbers are not stored, because only error messages need them. Each call therefore parses the text again.
    line_of: Callable[[Path], int]
    first_index: int = 0  # If the value is part of a top-level list, its position in that list.


def list_limit(key: str | None) -> tuple[int, str]:
    """Return the maximum length of the list under a document's top-level `key`, and the message for a longer list."""
    maximum, noun = (limits.HOSTS, "hosts") if key == "hosts" else (limits.LIST_ENTRIES, "entries in a list")
    return maximum, f"this entry is over the limit of {maximum:,} {noun}"


def read_input_file(path: str) -> InputFile:
    name = "standard input" if path == STDIN else path
    try:
        if path != STDIN:
            with pathlib.Path(path).open("rb") as stream:
                return _decode(name, _read_bounded(name, stream, os.fstat(stream.fileno()).st_size))
        if sys.stdin is None:
            raise InvalidInput(f"{name} is closed")
        return _decode(name, _read_bounded(name, sys.stdin.buffer, known_size=0))
    except OSError as error:
        raise InvalidInput(f"cannot read {name}: {error.strerror}") from None


def _read_bounded(name: str, stream: BinaryIO, known_size: int) -> bytes:
    if known_size <= limits.FILE_BYTES:
        data = stream.read(limits.FILE_BYTES + 1)
        if len(data) <= limits.FILE_BYTES:
            return data
    raise InvalidInput(f"{name} is over the limit of {limits.FILE_BYTES // 2**20} MB per file")


def _decode(name: str, data: bytes) -> InputFile:
    for signatures, cause in _BINARY_SIGNATURES.items():
        if data.startswith(signatures):
            raise InvalidInput(f"{name} {cause}")
    encoding = encoding_of(data)
    try:
        source = InputFile(name, _normalize(data.decode(encoding)))
    except UnicodeDecodeError as error:
        # No other encoding is tried: legacy code pages cannot be detected, and a wrong guess would rename a host.
        valid_part = InputFile(name, _normalize(data[: error.start].decode(encoding, "replace")))
        cause = f"the byte 0x{data[error.start]:02X} is not valid {encoding.upper()}; save the file as UTF-8"
        raise valid_part.error_at(valid_part.line_at(len(valid_part.text)), cause) from None
    if (offset := source.text.find("\0")) >= 0:
        raise source.error_at(source.line_at(offset), "found a NUL character, so this is not a text file")
    if fence := _MARKDOWN_FENCE.match(source.text):
        cause = "found a Markdown fence; remove the ``` lines around the content"
        raise source.error_at(source.line_at(fence.end()), cause)
    return source


def _normalize(text: str) -> str:
    # Files joined with `cat` have a byte order mark at the start of each part, and DOS tools end a file with Ctrl-Z.
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")
