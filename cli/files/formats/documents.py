"""Reads a file as JSON or YAML, choosing the format by the file's suffix or else by its content."""

import re
from collections.abc import Iterator
from itertools import chain, islice

from shardsched.cli.files.formats.input_file import InputFile, ParsedDocument
from shardsched.cli.files.formats.json_documents import NotJson, read_json
from shardsched.cli.files.formats.yaml_documents import read_yaml
from shardsched.model.errors import InvalidInput

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
YAML_SUFFIXES = (".yaml", ".yml")

# This matches `{` or `[` after any white space and comments.
_OPENS_WITH_BRACKET = re.compile(r"(?:\s++|(?:#|//).*+)*+[{\[]")
# A file that starts with a bracket is treated as JSON if this many of its first documents parse as JSON.
_DOCUMENTS_READ_AHEAD = 1000


def read_documents(source: InputFile) -> Iterator[ParsedDocument]:
    """Parse the documents one at a time, so that a caller can reject a huge file at its first invalid document."""
    if source.suffix in JSON_SUFFIXES:
        return read_json(source)
    if not _OPENS_WITH_BRACKET.match(source.text):
        return read_yaml(source)
    # YAML's flow style also starts with a bracket. JSON is tried first because it parses much faster.
    try:
        return _read_ahead(read_json(source))
    except NotJson as not_json:
        try:
            return _read_ahead(read_yaml(source))
        except InvalidInput:
            if source.suffix in YAML_SUFFIXES:
                raise
            raise not_json from None


def _read_ahead(documents: Iterator[ParsedDocument]) -> Iterator[ParsedDocument]:
    """Parse the first documents now, so that a syntax error in them is raised here. Return all the documents."""
    return chain(list(islice(documents, _DOCUMENTS_READ_AHEAD)), documents)
