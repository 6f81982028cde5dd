"""Filters for a request's node rules, which restrict a node's name, cell, hypervisor or aggregates.

An adapter, such as the one for Nova, adds these rules to the request.
"""

from collections.abc import Callable, Iterable, Sequence

from shardsched.constraints.base import Constraint
from shardsched.constraints.hosts.zone import describe_other_zone
from shardsched.engine.columns import Mask
from shardsched.engine.plugins.base import Filter
from shardsched.engine.table.aggregate_metadata import describe_metadata
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts.fleet import CELL_DISABLED, MEMBER_OF, Node, hypervisor_of
from shardsched.model.hosts.inventory import ZONE_KEY
from shardsched.model.plugins import Rules
from shardsched.model.requests.overrides import NodeRule, Waiver
from shardsched.model.requests.request import Request
from shardsched.model.text.phrases import abbreviate

# These fields have a different value on nearly every node, so matching nodes are looked up in an index.
_INDEXED_FIELDS: dict[str, Callable[[Node], str]] = {
    "name": lambda node: node.name or node.host,
    "uuid": lambda node: node.uuid,
    "lowercase_host": lambda node: node.host.lower(),
}
# Many nodes share each value of these fields, so every node is tested and the result is cached.
_SCANNED_FIELDS: dict[str, Callable[[Node], Iterable[str]]] = {
    "cell": lambda node: (node.cell,),
    "cell_status": lambda node: ("disabled" if node.attributes.get(CELL_DISABLED) else "enabled",),
    "hypervisor": lambda node: (hypervisor_of(*map(node.attributes.get, ("hypervisor_type", "hypervisor_version"))),),
    # Only nodes mirrored from Nova have aggregate uuids. For other nodes, the aggregate names are used.
    "aggregate": lambda node: node.attributes.get(MEMBER_OF, node.aggregates),
}


class NodeRules(Constraint):
    """Applies a request's node rules for the given `fields` only.

    Each set of fields gets its own NodeRules object, and so its own position in the filter order.
    """

    waived_by = frozenset()  # No request may skip the whole constraint. Each NodeRuleFilter has its own waivers.

    def __init__(self, *fields: str) -> None:
        self._fields = fields

    def filters(self, hosts: HostTable, request: Request, rules: Rules) -> Sequence[Filter]:
        node_rules = (rule for rule in request.overrides.node_rules if rule.field in self._fields)
        return [NodeRuleFilter(rule) for rule in sorted(node_rules, key=lambda rule: rule.field == "aggregate")]


class NodeRuleFilter(Filter):
    name = ""  # The rule supplies the filter's name.
    reads_use = False  # The filter does not read resource usage, so its result is cached.

    def __init__(self, rule: NodeRule) -> None:
        self._rule, self.name, self.blocks_only_new_instances = rule, rule.step_name, rule.blocks_only_new_instances
        self.waived_by = frozenset([Waiver.REBUILD] if rule.field == "aggregate" else [])

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        field, values = self._rule.field, frozenset(self._rule.values)
        if field in _INDEXED_FIELDS:
            matches = hosts.where_key_in(_INDEXED_FIELDS[field], values)
        else:
            read = _SCANNED_FIELDS[field]
            matches = hosts.where((NodeRuleFilter, field, values), lambda node: not values.isdisjoint(read(node)))
        return ~matches if self._rule.negate else matches

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return self._rule.reason

    def reason_for_host(self, hosts: HostTable, request: Request, row: int) -> str:
        rule, node = self._rule, hosts.nodes[row]
        if rule.field == "aggregate":
            return _describe_aggregates(rule, node, request)
        if rule.field == "cell_status":
            return f"its cell {node.cell} is disabled; `nova-manage cell_v2 update_cell --enable` enables it"
        if rule.field == "cell" and rule.negate:
            return f"the database of its cell {node.cell} does not answer; see `shardsched status`"
        if rule.field == "cell":
            return f"it is in the cell {node.cell}, and the instance must stay in {abbreviate(rule.values)}"
        return rule.reason


def spread_domain_rules(request: Request) -> list[NodeRule]:
    """Return the node rules that also affect spreading.

    A spread rule compares a topology domain, such as a rack, only if some node in the domain passes these node rules.
    """
    return [rule for rule in request.overrides.node_rules if rule.limits_spread_domains]


def _describe_aggregates(rule: NodeRule, node: Node, request: Request) -> str:
    if rule.step_name == "zone":
        if (request.zone or "").lower() not in map(str.lower, node.metadata.get(ZONE_KEY, ())):
            return describe_other_zone(node, request)
        return "it is in the zone in Nova, but not in Placement; run `nova-manage placement sync_aggregates`"
    if rule.step_name == "tenant":
        projects = describe_metadata(node.metadata, "filter_tenant_id", is_prefix=True)
        return f"it is in no Placement aggregate of the project {request.project}; its aggregates have {projects}"
    if rule.step_name == "isolated aggregates":
        traits = describe_metadata(node.metadata, "trait:", is_prefix=True)
        return f"its aggregates have {traits}, and take only requests that require all of those traits"
    if rule.negate:
        forbidden = [uuid for uuid in _SCANNED_FIELDS["aggregate"](node) if uuid in rule.values]
        return f"it is in the forbidden aggregate {abbreviate(forbidden)}"
    return f"it is in none of the required aggregates {abbreviate(rule.values)}"
