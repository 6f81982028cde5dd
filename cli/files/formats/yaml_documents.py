"""Reads YAML documents by building values directly from PyYAML's parser events.

PyYAML's own loader would silently accept a repeated key, convert a host named `no` or `007` to another type, and
recurse without a limit.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from shardsched.api.validation.coerce import UnquotedText
from shardsched.cli.files.formats.input_file import TOO_DEEP_MESSAGE, InputFile, ParsedDocument, list_limit
from shardsched.model import limits
from shardsched.model.errors import InvalidInput, Path, quoted

_Parser: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)

_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_CORE_TAG_PREFIX = "tag:yaml.org,2002:"
_TEXT_TAGS = frozenset({"!", f"{_CORE_TAG_PREFIX}str"})
_KNOWN_TAGS = _TEXT_TAGS | {None, *(_CORE_TAG_PREFIX + name for name in ("int", "float", "bool", "null", "map", "seq"))}

# These constants limit how far aliases may expand a file. They allow a template that every host shares, but not an
# alias bomb. The expanded size may be `_BASE_EXPANSION` plus `_EXPANSION_RATIO` times the written size. The written
# size counts the keys and values in the file. Comments do not count, and only the start of a long string counts, so
# that padding a file cannot raise its limit.
_BASE_EXPANSION = 4 * 2**20
_EXPANSION_RATIO = 200
_NODE_SIZE = 4  # Each YAML node (a key or a value) counts as this many bytes, in addition to its text.
# Aliases are also limited within each entry. An entry is a value at `_ENTRY_DEPTH`, such as one host in `hosts`.
_MAX_NODES_PER_ENTRY = 1_000_000
_ENTRY_DEPTH = 2


class _AnchoredValue(NamedTuple):
    """A value that is marked with `&name`, so that the alias `*name` can repeat it."""

    value: Any
    size: int  # How much each alias of the value adds to the expanded size of the file.
    nodes: int  # How many keys and values it has, with its own aliases expanded.
    height: int  # The levels of nesting inside the value.


def read_yaml(source: InputFile) -> Iterator[ParsedDocument]:
    """Yield the file's non-empty documents."""
    try:
        yield from _DocumentBuilder(source).documents()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(source, error) from None
    except yaml.reader.ReaderError as error:
        character = chr(error.character) if isinstance(error.character, int) else error.character
        line = source.line_at(max(source.text.find(character), 0))
        raise source.error_at(line, f"YAML does not allow the character {quoted(character)}") from None


class _DocumentBuilder:
    def __init__(self, source: InputFile) -> None:
        self._source = source
        self._next_event = _Parser(source.text).get_event
        self._anchors: dict[str, _AnchoredValue] = {}
        self._expanded_size = self._written_size = 0  # The size so far, with and without expanding the aliases.
        self._nodes = self._nodes_before_entry = 0  # The number of keys and values, with the aliases expanded.
        self._deepest = 0  # The greatest depth that has been reached in the current anchored value, or in the file.

    def documents(self) -> Iterator[ParsedDocument]:
        number = 0
        while not isinstance(event := self._next_event(), yaml.StreamEndEvent):
            if isinstance(event, yaml.DocumentStartEvent):
                line_of = functools.partial(_line_of, self._source, number)
                for index, value in enumerate(self._document_values(self._next_event())):
                    yield ParsedDocument(value, from_yaml=True, line_of=line_of, first_index=index)
                number += 1

    def _document_values(self, event: Any) -> Iterator[Any]:
        """Yield the document's value. If it is a list, yield each item in a list of its own (see `ParsedDocument`)."""
        if type(event) is not yaml.SequenceStartEvent or event.tag not in _KNOWN_TAGS:
            if (value := self._node(event, depth=0)) is not None:
                yield value
            return
        if type(event := self._next_event()) is yaml.SequenceEndEvent:
            yield []
        while type(event) is not yaml.SequenceEndEvent:
            yield [self._node(event, depth=1)]
            event = self._next_event()

    def _node(self, event: Any, depth: int, key: str | None = None) -> Any:
        """Build the value that starts with `event`.

        If the value is directly in a top-level map, `key` is its key there. The key decides how long a list may be.
        """
        if depth <= _ENTRY_DEPTH:
            self._nodes_before_entry = self._nodes
        if type(event) is yaml.AliasEvent:
            return self._alias(event, depth)
        if event.anchor is None:
            return self._build(event, depth, key)
        size_before, nodes_before, deepest_before = self._expanded_size, self._nodes, self._deepest
        self._deepest = depth
        value = self._build(event, depth, key)
        size, nodes = self._expanded_size - size_before, self._nodes - nodes_before
        self._anchors[event.anchor] = _AnchoredValue(value, size, nodes, self._deepest - depth)
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _alias(self, event: Any, depth: int) -> Any:
        if (anchored := self._anchors.get(event.anchor)) is None:
            raise self._error_at(event, f"the alias *{event.anchor} must come after the value marked &{event.anchor}")
        self._check_depth(event, depth + anchored.height)
        self._expanded_size += anchored.size
        self._nodes += anchored.nodes
        self._written_size += _NODE_SIZE
        if self._expanded_size > (
            limit := min(limits.FILE_BYTES, _BASE_EXPANSION + _EXPANSION_RATIO * self._written_size)
        ):
            raise self._error_at(event, f"aliases expand this file past its limit of {limit // 2**20} MB")
        if self._nodes - self._nodes_before_entry > _MAX_NODES_PER_ENTRY:
            raise self._error_at(event, f"aliases expand this entry past its limit of {_MAX_NODES_PER_ENTRY:,} values")
        return anchored.value

    def _build(self, event: Any, depth: int, key: str | None) -> Any:
        if event.tag not in _KNOWN_TAGS:
            raise self._error_at(event, f"the tag {quoted(event.tag.replace(_CORE_TAG_PREFIX, '!!'))} is not supported")
        self._expanded_size += _NODE_SIZE
        self._written_size += _NODE_SIZE
        self._nodes += 1
        if type(event) is yaml.ScalarEvent:
            text = event.value
            self._expanded_size += (length := len(text))
            self._written_size += min(length, limits.NAME_LENGTH)
            # A scalar has a `style` if it is quoted or is a block of text.
            if event.tag in _TEXT_TAGS or (event.style and event.tag is None):
                return text
            return None if text in _NULLS else UnquotedText(text)
        self._check_depth(event, depth + 1)
        if type(event) is yaml.MappingStartEvent:
            return self._mapping(depth + 1)
        maximum, too_long_message = list_limit(key)
        items: list[Any] = []
        while type(event := self._next_event()) is not yaml.SequenceEndEvent:
            if len(items) == maximum:
                raise self._error_at(event, too_long_message)
            items.append(self._node(event, depth + 1))
        return items

    def _mapping(self, depth: int) -> dict[str, Any]:
        items: dict[str, Any] = {}
        merged: dict[str, Any] = {}  # The items from YAML's merge key `<<`, which the map's own items override.
        while type(event := self._next_event()) is not yaml.MappingEndEvent:
            key = self._node(event, depth)
            if not isinstance(key, str):
                raise self._error_at(event, "a key must be text")
            if key in items:
                raise self._error_at(event, f"the key {quoted(key)} is given twice; keep one")
            if len(items) == limits.LIST_ENTRIES:
                raise self._error_at(event, f"this key is over the limit of {limits.LIST_ENTRIES:,} keys in a map")
            value = self._node(self._next_event(), depth, key if depth == 1 else None)
            if key == "<<" and isinstance(key, UnquotedText):
                self._merge(event, value, merged)
            else:
                items[key] = value
        return merged | items if merged else items

    def _merge(self, event: Any, templates: Any, merged: dict[str, Any]) -> None:
        for template in templates if isinstance(templates, list) else [templates]:
            if not isinstance(template, dict):
                raise self._error_at(event, "`<<` takes a map or a list of maps")
            for key, value in template.items():
                merged.setdefault(key, value)

    def _check_depth(self, event: Any, depth: int) -> None:
        if depth > self._deepest:
            if depth > limits.NESTING:
                raise self._error_at(event, TOO_DEEP_MESSAGE)
            self._deepest = depth

    def _error_at(self, event: Any, cause: str) -> InvalidInput:
        return self._source.error_at(event.start_mark.line + 1, cause)


def _syntax_error(source: InputFile, error: yaml.MarkedYAMLError) -> InvalidInput:
    cause = f"not valid YAML: {error.problem}"
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    # The parser reads ahead, so it can reach its own nesting limit before `_check_depth` fails. Give the same message.
    if "nesting depth" in cause:
        return source.error_at(line, TOO_DEEP_MESSAGE)
    if error.context_mark and error.context_mark.line + 1 != line:
        cause += f" ({error.context} that starts on line {error.context_mark.line + 1})"
    text = source.text.split("\n", line)[line - 1 : line]
    if text and text[0].lstrip(" ").startswith("\t"):
        cause += "; indent with spaces, not tabs"
    elif (space := source.text.find(":\xa0")) >= 0:
        cause += f"; line {source.line_at(space)} has a no-break space after a colon, where YAML needs a plain one"
    return source.error_at(line, cause)


def _line_of(source: InputFile, document_index: int, target_path: Path) -> int:
    """Return the line of the value at `target_path` in one document, or of its nearest parent that exists."""
    events = iter(_Parser(source.text).get_event, None)
    documents_started = 0
    for event in events:
        documents_started += isinstance(event, yaml.DocumentStartEvent)
        if documents_started > document_index:
            break
    node: Any = next(events)
    line: int = node.start_mark.line
    for step in target_path:
        if (child := _child(events, node, step)) is None:
            break
        line, node = child
    return line + 1


def _child(events: Iterator[Any], parent: Any, step: str | int) -> tuple[int, Any] | None:
    """Advance to the child of `parent` whose key or index is `step`, and return the child's line and first event."""
    if not isinstance(parent, yaml.CollectionStartEvent):
        return None
    for index, key_or_item in enumerate(events):
        if isinstance(key_or_item, yaml.CollectionEndEvent):
            break
        is_map = isinstance(parent, yaml.MappingStartEvent)
        node = next(events) if is_map else key_or_item
        if (getattr(key_or_item, "value", None) if is_map else index) == step:
            return key_or_item.start_mark.line, node
        # This is another child, so skip the events inside it.
        depth = int(isinstance(node, yaml.CollectionStartEvent))
        while depth:
            event = next(events)
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
    return None
