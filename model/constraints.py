"""The hard constraints as the claim rechecks them, one node at a time."""

from shardsched.model.fleet import GroupMembers, Node, Plan
from shardsched.model.labels import domain_rules, selectors, taints
from shardsched.model.labels.topology_counts import TopologyCounts
from shardsched.model.request import Request


def selects(request: Request, node: Node) -> bool:
    return selectors.any_matches(selectors.alternatives(request.host_selector), node.labels)


def barring_taints(request: Request, node: Node) -> tuple[str, ...]:
    return taints.untolerated(node.taints, request.tolerations, taints.BLOCKING_EFFECTS)


def allow(plan: Plan, node: Node, group: GroupMembers | None, census: TopologyCounts) -> bool:
    """Whether one more of the plan's instances may go on the node, whose version vouches for its labels and taints."""
    request = plan.request
    if (request.terms and request.terms.forced) or (request.change and request.change.shrinks):
        return True
    if group and group.is_moving and domain_rules.is_in_transit(census, request, group):
        return False
    if (request.host_selector and not selects(request, node)) or (node.taints and barring_taints(request, node)):
        return False
    by_host = group.by_host if group else {}
    return not request.has_neighbours or domain_rules.admits(census, request, node, by_host, plan.compared)
