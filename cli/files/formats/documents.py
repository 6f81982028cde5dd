"""Reads a file as JSON or YAML, choosing the format by the file's suffix or else by its content."""

import re
from collections.abc import Iterator
from itertools import chain, islice

from shardsched.cli.files.formats.input_file import Document, InputFile
from shardsched.cli.files.formats.json_documents import NotJson, read_json
from shardsched.cli.files.formats.yaml_documents import read_yaml
from shardsched.model.errors import InvalidInput

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
YAML_SUFFIXES = (".yaml", ".yml")

_OPENS_WITH_BRACKET = re.compile(r"(?:\s++|(?:#|//).*+)*+[{\[]")


def read_documents(source: InputFile) -> Iterator[Document]:
    """Parse the documents one at a time, so that a caller can reject a huge file at its first invalid document."""
    if source.suffix in JSON_SUFFIXES:
        return read_json(source)
    if not _OPENS_WITH_BRACKET.match(source.text):
        return read_yaml(source)
    # YAML's flow style also starts with a bracket. JSON is tried first because it parses much faster.
    try:
        documents = read_json(source)
        # YAML needs `---` between documents, so a file that starts with two JSON values is not YAML.
        return chain(list(islice(documents, 2)), documents)
    except NotJson as not_json:
        try:
            return iter(list(read_yaml(source)))
        except InvalidInput:
            if source.suffix in YAML_SUFFIXES:
                raise
            raise not_json from None
