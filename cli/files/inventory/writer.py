"""Writes an inventory as YAML or JSON, in the shortest form that loads back unchanged."""

import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any

import msgspec
import yaml

from shardsched.model.hosts.inventory import Inventory

_Emitter: Any = getattr(yaml, "CSafeDumper", yaml.SafeDumper)

# This matches text that no YAML parser reads as a number, a date, a boolean or null.
_SAFE_UNQUOTED = re.compile(r"(?!(?:y|n|yes|no|on|off|true|false|null)$)[a-z_][\w./-]*", re.IGNORECASE | re.ASCII)
_MAX_ITEMS_PER_LINE = 8


def to_builtins(inventory: Inventory) -> dict[str, Any]:
    hosts = msgspec.to_builtins(inventory.hosts)
    for host in hosts:
        # A resource that has only a total is written as a number.
        resources = host["resources"].items()
        host["resources"] = {name: fields["total"] if len(fields) == 1 else fields for name, fields in resources}
    optional_lists = {"images": inventory.images, "daemon_sets": inventory.daemon_sets}
    non_empty_lists = {key: msgspec.to_builtins(values) for key, values in optional_lists.items() if values}
    return {"hosts": hosts, "aggregates": msgspec.to_builtins(inventory.aggregates)} | non_empty_lists


def to_yaml(inventory: Inventory) -> str:
    stream_start = [yaml.StreamStartEvent(), yaml.DocumentStartEvent()]
    stream_end = [yaml.DocumentEndEvent(), yaml.StreamEndEvent()]
    stream = itertools.chain(stream_start, _events(to_builtins(inventory), depth=0), stream_end)
    text: str = yaml.emit(stream, Dumper=_Emitter, allow_unicode=True, width=120)
    return text


def _events(value: Any, depth: int) -> Iterator[yaml.Event]:
    if isinstance(value, dict):
        is_one_line = _fits_a_line(value.values(), depth)
        yield yaml.MappingStartEvent(anchor=None, tag=None, implicit=True, flow_style=is_one_line)
        for key, child in value.items():
            yield _scalar(key)
            yield from _events(child, depth + 1)
        yield yaml.MappingEndEvent()
    elif isinstance(value, list | tuple):
        yield yaml.SequenceStartEvent(anchor=None, tag=None, implicit=True, flow_style=_fits_a_line(value, depth))
        for child in value:
            yield from _events(child, depth + 1)
        yield yaml.SequenceEndEvent()
    else:
        yield _scalar(value)


def _fits_a_line(children: Collection[Any], depth: int) -> bool:
    """Return whether to write a list or map on one line. A host or an aggregate (depth 2) is never on one line."""
    is_flat = not any(isinstance(child, dict | list | tuple) for child in children)
    return depth > 2 and is_flat and len(children) <= _MAX_ITEMS_PER_LINE


def _scalar(value: object) -> yaml.ScalarEvent:
    if isinstance(value, str):
        text, style = value, None if _SAFE_UNQUOTED.fullmatch(value) else '"'
    else:
        text, style = "null" if value is None else str(value).lower(), None
    # `implicit` says that no tag is written, whether the scalar is plain or quoted.
    return yaml.ScalarEvent(anchor=None, tag=None, implicit=(True, True), value=text, style=style)
