"""The filter for the hint `query`, a prefix expression over a host's state such as `[">=", "$free_ram_mb", 1024]`."""

import functools
import json
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from shardsched.engine import Filter, HostTable, Mask
from shardsched.engine.table.host_attributes import split_path, value_at
from shardsched.model import limits
from shardsched.model.errors import quoted
from shardsched.model.hosts.fleet import Node, NodeUsage
from shardsched.model.requests.request import Request

_Expression = Callable[[Node, NodeUsage], Any]


def _first_against_rest(compare: Callable[[Any, Any], Any]) -> Callable[[list[Any]], bool]:
    return lambda values: len(values) > 1 and all(compare(values[0], other) for other in values[1:])


_OPERATORS: dict[str, Callable[[list[Any]], Any]] = {
    "=": _first_against_rest(operator.eq),
    "<": _first_against_rest(operator.lt),
    ">": _first_against_rest(operator.gt),
    "<=": _first_against_rest(operator.le),
    ">=": _first_against_rest(operator.ge),
    "in": lambda values: len(values) > 1 and values[0] in values[1:],
    # Nova's `not` returns a list. A top-level list is true if any item is true. A nested list is true unless empty.
    "not": lambda values: [not value for value in values],
    "or": any,
    "and": all,
}


class JsonFilter(Filter):
    """Passes the hosts for which the query is true.

    If a host has no value for a `$variable`, the variable is dropped from its operator's arguments.
    """

    def applies(self, request: Request) -> bool:
        return bool(request.hints.get("query"))

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        query = _parse(request.hints["query"])
        if isinstance(query, str):
            return np.zeros(len(hosts), bool)

        def matches(node: Node, usage: NodeUsage) -> bool:
            try:
                result = query(node, usage)
            except TypeError:
                return False
            return any(result) if isinstance(result, list) else bool(result)

        return hosts.by_state((JsonFilter, request.hints["query"]), matches) > 0

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        query = _parse(request.hints["query"])
        return f"the hint `query` is malformed: {query}" if isinstance(query, str) else "none meets the hint `query`"


@functools.lru_cache(maxsize=64)
def _parse(text: str | tuple[str, ...]) -> _Expression | str:
    """Return the query as a function, or an error message."""
    if not isinstance(text, str):
        return "it is given more than once"
    try:
        if text.count(",") >= limits.QUERY_TERMS:
            return f"it is over the limit of {limits.QUERY_TERMS:,} terms"
        query = json.loads(text) or []
        return _compile(query, 0) if isinstance(query, list) else "it must be a JSON list"
    except (ValueError, RecursionError) as error:
        return str(error)


def _compile(expression: Any, depth: int) -> _Expression:
    if depth > limits.NESTING:
        raise ValueError(f"more than {limits.NESTING} levels of nesting")
    if isinstance(expression, str) and expression.startswith("$"):
        path = split_path(expression[1:], ".")
        return lambda node, usage: value_at(node, path, usage)
    if not expression or not isinstance(expression, list):
        # As in Nova, an empty list is true, and an empty string is dropped like a missing variable.
        constant = True if expression == [] else None if expression == "" else expression
        return lambda node, usage: constant
    if not isinstance(expression[0], str) or expression[0] not in _OPERATORS:
        raise ValueError(f"{quoted(expression[0])} is not one of {' '.join(_OPERATORS)}")
    apply = _OPERATORS[expression[0]]
    operands = [_compile(operand, depth + 1) for operand in expression[1:]]
    return lambda node, usage: apply([value for operand in operands if (value := operand(node, usage)) is not None])
