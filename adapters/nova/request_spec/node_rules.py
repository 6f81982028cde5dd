"""Translates Nova's restrictions on cells, nodes and aggregates into node rules, which the engine filters nodes by.

A NodeRule's arguments are its name, the node's field, the accepted values, and the reason to give if no node passes.
"""

from collections.abc import Iterable, Iterator, Sequence

from shardsched.adapters.nova.request_spec.resources import MemberOf
from shardsched.model.requests.overrides import NodeRule
from shardsched.model.text.phrases import abbreviate


def build(
    node_names: Sequence[str],
    cell: str | None,
    dead_cells: Sequence[str],
    ignore_hosts: Sequence[str],
    member_of: Sequence[MemberOf],
) -> Iterator[NodeRule]:
    if node_names:
        yield NodeRule("host", "name", tuple(node_names), f"none is the requested node {abbreviate(node_names)}")
    # A request that is bound to a cell stays there even if the cell is disabled.
    if cell:
        yield NodeRule("cell", "cell", (cell,), f"none is in the instance's cell, {cell}", limits_spread_domains=True)
    else:
        yield NodeRule("cell", "cell_status", ("enabled",), "each is in a disabled cell", limits_spread_domains=True)
    if dead_cells:
        reason = f"each is in a cell whose database does not answer ({abbreviate(dead_cells)}); see `shardsched status`"
        yield NodeRule("cell database", "cell", tuple(dead_cells), reason, negate=True, blocks_only_new_instances=True)
    if ignore_hosts:
        hosts, reason = tuple(host.lower() for host in ignore_hosts), _describe_ignored(ignore_hosts)
        yield NodeRule("exclude", "lowercase_host", hosts, reason, negate=True, blocks_only_new_instances=True)
    for step, aggregates, is_forbidden, description in member_of:
        kind = "forbids" if is_forbidden else "requires"
        where = description or f"an aggregate that the request {kind} ({abbreviate(aggregates)})"
        reason = f"{'each' if is_forbidden else 'none'} is in {where}"
        yield NodeRule(step, "aggregate", aggregates, reason, negate=is_forbidden, limits_spread_domains=True)


def _describe_ignored(hosts: Sequence[str]) -> str:
    """Return the reason for the `ignore_hosts` rule.

    The first host is the one that the server is leaving. Any later hosts failed Nova's checks for a live migration.
    """
    source, *tried = hosts
    if not tried:
        return f"the server is leaving {source}"
    return f"the server is leaving {source}, and Nova has already tried {abbreviate(tried)}; see nova-conductor's log"


def exclude_rejected(node_uuids: Iterable[str]) -> NodeRule:
    reason = "each has been tried, and turned out to be full in Placement or out of service"
    return NodeRule("claim", "uuid", tuple(sorted(node_uuids)), reason, negate=True, blocks_only_new_instances=True)
