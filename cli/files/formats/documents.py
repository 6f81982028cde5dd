"""Reads a file as JSON or YAML, choosing the format by the file's suffix or else by its content."""

import re

from shardsched.cli.files.formats.input_file import Document, InputFile
from shardsched.cli.files.formats.json_documents import NotJson, read_json
from shardsched.cli.files.formats.yaml_documents import read_yaml
from shardsched.model.errors import InvalidInput

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
YAML_SUFFIXES = (".yaml", ".yml")

_OPENS_WITH_BRACKET = re.compile(r"(?:\s++|(?:#|//).*+)*+[{\[]")


def read_documents(source: InputFile) -> list[Document]:
    if source.suffix in JSON_SUFFIXES:
        return list(read_json(source))
    if not _OPENS_WITH_BRACKET.match(source.text):
        return list(read_yaml(source))
    # YAML's flow style also starts with a bracket. JSON is tried first because it parses much faster.
    try:
        return list(read_json(source))
    except NotJson as not_json:
        try:
            return list(read_yaml(source))
        except InvalidInput:
            if source.suffix in YAML_SUFFIXES:
                raise
            raise not_json from None
