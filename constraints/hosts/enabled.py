"""Only enabled hosts take new instances."""

from shardsched.constraints.base import ProposedClaim, SimpleConstraint
from shardsched.engine.columns import Mask
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts import host_states
from shardsched.model.hosts.fleet import Node
from shardsched.model.requests.request import Request
from shardsched.model.text.phrases import abbreviate


class ComputeFilter(SimpleConstraint):
    name = "enabled"
    reads_use = False  # The filter does not read resource usage, so its result is cached.
    blocks_only_new_instances = True

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.where(ComputeFilter, lambda node: node.enabled)  # The first argument is a cache key.

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        """Say why the hosts in `left`, which passed the earlier filters, all fail."""
        nodes = [hosts.nodes[row] for row in left.nonzero()[0].tolist()]
        hosts_by_state: dict[str, dict[str, None]] = {}
        for node in nodes:
            hosts_by_state.setdefault(" and ".join(_blocking_states(node)), {})[node.host] = None
        return "; ".join(
            f"{abbreviate(sorted(names), 3)} {'is' if len(names) == 1 else 'are'} {state}"
            for state, names in sorted(hosts_by_state.items())
        )

    def reason_for_host(self, hosts: HostTable, request: Request, row: int) -> str:
        node = hosts.nodes[row]
        if host_states.STATES_KEY not in node.attributes:
            return "it is disabled; `shardsched host enable` enables it"
        return "; ".join(host_states.DESCRIPTIONS.get(state, f"it is {state}") for state in _blocking_states(node))

    def allows(self, claim: ProposedClaim) -> bool:
        return claim.is_node_enabled


def _blocking_states(node: Node) -> list[str]:
    """Return the states that explain why the node is not enabled. UNMAPPED is left out, because it blocks nothing."""
    states = host_states.states_of(node.attributes, is_enabled=False)
    return [state for state in states if state != host_states.UNMAPPED]
