"""The node rules that an adapter adds to a request, such as a required cell or aggregate."""

from collections.abc import Callable, Iterable, Sequence

from shardsched.constraints.base import Constraint
from shardsched.engine.columns import Mask
from shardsched.engine.plugins.base import Filter
from shardsched.engine.table.host_table import HostTable
from shardsched.model.fleet import CELL_DISABLED, MEMBER_OF, Node, hypervisor_of
from shardsched.model.overrides import NodeRule, Waiver
from shardsched.model.plugins import Rules
from shardsched.model.request import Request

_INDEXED_FIELDS: dict[str, Callable[[Node], str]] = {
    "name": lambda node: node.name or node.host,
    "uuid": lambda node: node.uuid,
    "lowercase_host": lambda node: node.host.lower(),
}
_SHARED_FIELDS: dict[str, Callable[[Node], Iterable[str]]] = {
    "cell": lambda node: (node.cell,),
    "cell_status": lambda node: ("disabled" if node.attributes.get(CELL_DISABLED) else "enabled",),
    "hypervisor": lambda node: (hypervisor_of(*map(node.attributes.get, ("hypervisor_type", "hypervisor_version"))),),
    # Only nodes mirrored from Nova have aggregate uuids. For other nodes, the aggregate names are used.
    "aggregate": lambda node: node.attributes.get(MEMBER_OF, node.aggregates),
}


class NodeRules(Constraint):
    """Applies the node rules for the given fields. The registry lists this class at two points in the filter order."""

    waived_by = frozenset()

    def __init__(self, *fields: str) -> None:
        self._fields = fields

    def filters(self, hosts: HostTable, request: Request, rules: Rules) -> Sequence[Filter]:
        own_rules = (rule for rule in request.overrides.node_rules if rule.field in self._fields)
        return [NodeRuleFilter(rule) for rule in sorted(own_rules, key=lambda rule: rule.field == "aggregate")]


class NodeRuleFilter(Filter):
    name = ""  # The rule supplies the filter's name.
    reads_use = False

    def __init__(self, rule: NodeRule) -> None:
        self._rule, self.name, self.blocks_new_only = rule, rule.step_name, rule.blocks_new_only
        self.waived_by = frozenset([Waiver.REBUILD] if rule.field == "aggregate" else [])

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        field, values = self._rule.field, frozenset(self._rule.values)
        if field in _INDEXED_FIELDS:
            matches = hosts.where_key_in(_INDEXED_FIELDS[field], values)
        else:
            read = _SHARED_FIELDS[field]
            matches = hosts.where((NodeRuleFilter, field, values), lambda node: not values.isdisjoint(read(node)))
        return ~matches if self._rule.negate else matches

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return self._rule.reason


def spread_domain_rules(request: Request) -> list[NodeRule]:
    return [rule for rule in request.overrides.node_rules if rule.limits_spread_domains]
