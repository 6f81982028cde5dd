"""Checks plans against the state that a claim transaction has read under its locks."""

from shardsched.constraints.base import ProposedClaim
from shardsched.constraints.registry import CONSTRAINTS
from shardsched.db.nodes.node_locks import LockedNodes
from shardsched.model.hosts.fleet import GroupMembers
from shardsched.model.hosts.plan import Plan, Selection
from shardsched.model.labels.topology_counts import TopologyCounts, label_set_of
from shardsched.model.requests.overrides import Waiver
from shardsched.model.requests.request import Request


class PlanChecker:
    """Checks one transaction's plans in turn. Each accepted plan counts against the plans that follow it."""

    def __init__(self, shard: str, nodes: LockedNodes, counts: TopologyCounts) -> None:
        self._shard, self._nodes, self._counts = shard, nodes, counts

    def try_add(self, plan: Plan, group: GroupMembers) -> bool:
        """If all the plan's instances pass every check, count them here and in `group`, and return True."""
        for position, selection in enumerate(plan.selections):
            if not self._allows(plan, selection, group):
                for earlier in plan.selections[:position]:
                    self._add(plan.request, earlier, group, -1)
                return False
            self._add(plan.request, selection, group, 1)
            # A node's NUMA usage can exceed its topology after the host is updated or instances are adopted, and the
            # audit accepts that. But the scheduler has now added an instance to this node, so any excess is a fault.
            self._nodes[selection.node.id].usage.numa_excess_accepted = False
        return True

    def _allows(self, plan: Plan, selection: Selection, group: GroupMembers) -> bool:
        request, node = plan.request, self._nodes.get(selection.node.id)
        # Reject a node whose version changed, because the filters saw its old attributes. Usage has no version and is
        # rechecked below, so a concurrent claim on a node that still has capacity causes no conflict.
        if node is None or node.shard != self._shard or node.version != selection.node.version:
            return False
        limit = selection.instance_limit
        if limit is not None and node.usage.instances >= limit and Waiver.SHRINK not in request.waivers:
            return False
        claim = ProposedClaim(request, plan, selection, node.enabled, node.resources, node.usage, group, self._counts)
        return all(constraint.allows(claim) for constraint in CONSTRAINTS.checked_at_commit(request))

    def _add(self, request: Request, selection: Selection, group: GroupMembers, count: int) -> None:
        node, usage = selection.node, self._nodes[selection.node.id].usage
        usage.add(request.resources, count)
        usage.assign(selection.assignment, count)
        if request.group:
            group.add(request.group, node.host, count)
        if request.group or label_set_of(request):
            self._counts.add(request, node.host, node.labels, count)
