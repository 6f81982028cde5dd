"""Translates Nova's restrictions on cells, nodes and aggregates into generic node rules."""

from collections.abc import Iterable, Iterator, Sequence

from shardsched.adapters.nova.request_spec.resources import MemberOf
from shardsched.model.overrides import NodeRule

_IN_FORBIDDEN_AGGREGATE = "each is in an aggregate that the request may not use"
_NOT_IN_REQUIRED_AGGREGATE = "none is in an aggregate that the request must use"


def build(
    node_names: Sequence[str],
    cell: str | None,
    dead_cells: Sequence[str],
    ignore_hosts: Sequence[str],
    member_of: Sequence[MemberOf],
) -> Iterator[NodeRule]:
    if node_names:
        yield NodeRule("host", "name", tuple(node_names), "none is the requested node")
    # A request that is bound to a cell stays there even if the cell is disabled.
    if cell:
        yield NodeRule("cell", "cell", (cell,), "none is in the instance's cell", limits_spread_domains=True)
    else:
        yield NodeRule("cell", "cell_status", ("enabled",), "each is in a disabled cell", limits_spread_domains=True)
    if dead_cells:
        reason = "each is in a cell whose database does not answer, so its state is unknown"
        yield NodeRule("cell database", "cell", tuple(dead_cells), reason, negate=True, blocks_new_only=True)
    if ignore_hosts:
        hosts, reason = tuple(host.lower() for host in ignore_hosts), "the request excludes them all"
        yield NodeRule("exclude", "lowercase_host", hosts, reason, negate=True, blocks_new_only=True)
    for step, aggregates, is_forbidden in member_of:
        reason = _IN_FORBIDDEN_AGGREGATE if is_forbidden else _NOT_IN_REQUIRED_AGGREGATE
        yield NodeRule(step, "aggregate", aggregates, reason, negate=is_forbidden, limits_spread_domains=True)


def exclude_rejected(node_uuids: Iterable[str]) -> NodeRule:
    reason = "each has been tried, and could not be claimed"
    return NodeRule("claim", "uuid", tuple(sorted(node_uuids)), reason, negate=True, blocks_new_only=True)
