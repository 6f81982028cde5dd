"""Checks a requested amount against the min_unit, max_unit and step_size of every node's inventory at once."""

from shardsched.engine.columns import Mask, Vector, read_only
from shardsched.engine.table.host_table import HostTable


def unit_limit(hosts: HostTable, resource_class: str, field: str) -> Vector:
    """Return one limit, such as `min_unit`, of each node's inventory of the class. It is 0 if the node has none."""
    cache_key = (unit_limit, resource_class, field)
    return hosts.column(cache_key, lambda node: getattr(node.resources.get(resource_class), field, 0))


def allows_amount(hosts: HostTable, resource_class: str, amount: int) -> Mask:
    """Return the nodes whose unit limits let one instance take this amount."""

    def derive() -> Mask:
        fields = ("min_unit", "max_amount", "step_size")  # `max_amount` is `max_unit`, or the total if that is unset.
        smallest, largest, steps = (unit_limit(hosts, resource_class, field) for field in fields)
        allowed = (smallest <= amount) & (amount <= largest)
        if (has_step := steps > 1).any():
            allowed[has_step] &= amount % steps[has_step] == 0
        return read_only(allowed)

    return hosts.cached((allows_amount, resource_class, amount), derive)
