"""What a host's own labels and taints say about a request."""

from shardsched.engine.framework.plugins import Filter
from shardsched.engine.table.columns import Mask
from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import quoted, suggestion
from shardsched.model.labels import selectors, taints
from shardsched.model.labels.selectors import Selector
from shardsched.model.plugins import Rules
from shardsched.model.request import Request

_TAINTS_NAMED = 3


def label_steps(request: Request, rules: Rules, hosts: HostTable) -> list[Filter]:
    steps: list[Filter] = [HostSelector(rules)] if request.host_selector else []
    return [*steps, Tolerated(rules)] if has_taints(hosts, taints.BLOCKING_EFFECTS) else steps


def has_taints(hosts: HostTable, effects: tuple[str, ...]) -> bool:
    def look() -> bool:
        return bool(
            hosts.where((has_taints, effects), lambda it: bool(taints.untolerated(it.taints, (), effects))).any()
        )

    return hosts.from_facts((has_taints, effects), look)


def selected(hosts: HostTable, any_of: tuple[Selector, ...]) -> Mask:
    return hosts.where((selected, any_of), lambda node: selectors.any_matches(any_of, node.labels))


def lacking_label(hosts: HostTable, key: str) -> str:
    known = {name for node in hosts.nodes for name in node.labels}
    return f"none has the label {quoted(key)}{'' if key in known else suggestion(key, known)}"


class HostSelector(Filter):
    name = "host_selector"
    reads_use = False

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return selected(hosts, selectors.alternatives(request.host_selector))

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        any_of = selectors.alternatives(request.host_selector)
        for requirement in any_of[0].requirements if len(any_of) == 1 else ():
            alone = Selector((requirement,))
            if not (selected(hosts, (alone,)) & left).any():
                has_key = selected(hosts, (Selector((selectors.Requirement(requirement.key, "exists"),)),))
                return f"none matches {quoted(str(alone))}" if has_key.any() else lacking_label(hosts, requirement.key)
        return f"none matches {' or '.join(quoted(str(selector)) for selector in any_of)}"


class Tolerated(Filter):
    name = "taints"
    reads_use = False

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        tolerations = request.tolerations
        return hosts.where(
            (Tolerated, tolerations),
            lambda node: not taints.untolerated(node.taints, tolerations, taints.BLOCKING_EFFECTS),
        )

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        if request.terms:
            # Another system's users may not be meant to know who its hosts are kept for.
            return "each has a taint that the request does not tolerate"
        distinct = {hosts.nodes[row].taints for row in left.nonzero()[0].tolist()}
        found = sorted(
            {it for some in distinct for it in taints.untolerated(some, request.tolerations, taints.BLOCKING_EFFECTS)}
        )
        more = f" and {len(found) - _TAINTS_NAMED} more" if len(found) > _TAINTS_NAMED else ""
        return f"each has a taint that the request does not tolerate: {', '.join(found[:_TAINTS_NAMED])}{more}"
