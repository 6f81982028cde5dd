"""Taints: a host takes only requests that tolerate its NoSchedule and NoExecute taints."""

from collections.abc import Iterator

from shardsched.constraints.audit import FleetSnapshot, Violation, is_verified
from shardsched.constraints.base import PreferenceWeigher, ProposedClaim, SimpleConstraint
from shardsched.constraints.validation import check_each
from shardsched.engine.columns import Mask, Vector
from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import Path
from shardsched.model.hosts.fleet import Node, PlacedInstance
from shardsched.model.hosts.inventory import Host
from shardsched.model.labels import taints
from shardsched.model.plugins import Option
from shardsched.model.requests.request import Request
from shardsched.model.text.names import check_name
from shardsched.model.text.phrases import abbreviate

_MAX_TAINTS_NAMED = 3
_SOFT_EFFECTS = (taints.PREFER_NO_SCHEDULE,)


class Taints(SimpleConstraint):
    name = "taints"
    reads_use = False  # The filter does not read resource usage, so its result is cached.

    def validate(self, request: Request) -> None:
        if request.tolerations:
            check_each(request.tolerations, lambda text: check_name(text, ()), ("tolerations",))
            check_each(request.tolerations, taints.parse_toleration, ("tolerations",))

    def applies_to_hosts(self, hosts: HostTable, request: Request) -> bool:
        return _any_host_has_taint(hosts, taints.BLOCKING_EFFECTS)

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        tolerations = request.tolerations
        return hosts.where((Taints, tolerations), lambda node: not _blocking_taints(node.taints, tolerations))

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        """Say why the hosts in `left`, which passed the earlier filters, all fail."""
        taint_sets = {hosts.nodes[row].taints for row in left.nonzero()[0].tolist()}
        names = sorted(
            {taint for taint_set in taint_sets for taint in _blocking_taints(taint_set, request.tolerations)}
        )
        return f"each has a taint that the request does not tolerate: {abbreviate(names, _MAX_TAINTS_NAMED)}"

    def reason_for_host(self, hosts: HostTable, request: Request, row: int) -> str:
        return (
            f"the request does not tolerate {', '.join(_blocking_taints(hosts.nodes[row].taints, request.tolerations))}"
        )

    def allows(self, claim: ProposedClaim) -> bool:
        node_taints = claim.selection.node.taints
        return not (node_taints and _blocking_taints(node_taints, claim.request.tolerations))

    def needs_audit(self, request: Request, node: Node) -> bool:
        return bool(node.taints)

    def violations(self, placed: PlacedInstance, node: Node, fleet: FleetSnapshot) -> Iterator[Violation]:
        if node.taints and (blocking := _blocking_taints(node.taints, placed.request.tolerations)):
            detail = f"is on {node.host}, and does not tolerate {', '.join(blocking)}"
            yield Violation.of(placed, self.name, detail, is_scheduler_fault=is_verified(placed))


class TaintTolerationWeigher(PreferenceWeigher):
    """Prefers the hosts with the fewest PreferNoSchedule taints that the request does not tolerate."""

    multiplier_option = "taint_toleration_weight_multiplier"
    options = (Option(multiplier_option, float, 3.0, "How strongly PreferNoSchedule taints keep instances away.", 0),)

    def multiplier(self, hosts: HostTable) -> float | Vector:
        return super().multiplier(hosts) if _any_host_has_taint(hosts, _SOFT_EFFECTS) else 0.0

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        tolerations = request.tolerations
        cache_key = TaintTolerationWeigher, tolerations
        return hosts.column(cache_key, lambda node: -len(taints.untolerated(node.taints, tolerations, _SOFT_EFFECTS)))


def check_taints(host: Host, path: Path) -> None:
    for field, parse in (("taints", taints.parse_taint), ("conditions", taints.taint_of_condition)):
        for index, text in enumerate(getattr(host, field)):
            check_name(text, (*path, field, index))
        check_each(getattr(host, field), parse, (*path, field))


def _blocking_taints(host_taints: tuple[str, ...], tolerations: tuple[str, ...]) -> tuple[str, ...]:
    """Return the host's NoSchedule and NoExecute taints that none of the tolerations matches."""
    return taints.untolerated(host_taints, tolerations, taints.BLOCKING_EFFECTS)


def _any_host_has_taint(hosts: HostTable, effects: tuple[str, ...]) -> bool:
    def is_tainted(node: Node) -> bool:
        return bool(taints.untolerated(node.taints, (), effects))

    cache_key = _any_host_has_taint, effects
    return hosts.cached(cache_key, lambda: bool(hosts.where(cache_key, is_tainted).any()))
