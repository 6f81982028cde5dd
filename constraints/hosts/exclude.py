"""Rejects the hosts that a request lists in `exclude`."""

from shardsched.constraints.base import SimpleConstraint
from shardsched.engine.columns import Mask
from shardsched.engine.table.host_table import HostTable
from shardsched.model.requests.overrides import Waiver
from shardsched.model.requests.request import Request
from shardsched.model.text.phrases import abbreviate


class ExcludedHosts(SimpleConstraint):
    name = "exclude"
    reads_use = False  # The filter does not read resource usage, so its result is cached.
    waived_by = frozenset({Waiver.SHRINK})  # The filter is skipped for a resize that only shrinks the instance.

    def applies(self, request: Request) -> bool:
        return bool(request.exclude)

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return ~hosts.named(request.exclude)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        """Say why the hosts in `left`, which passed the earlier filters, all fail."""
        names = sorted({hosts.nodes[row].host for row in left.nonzero()[0].tolist()})
        if not request.change:
            return f"the request's `exclude` lists {abbreviate(names)}"
        # For a move or a reschedule, the router adds the current host and any failed hosts to `exclude`.
        current_host = request.change.current_host
        causes = [f"the instance is already on {current_host}"] if current_host in names else []
        if other_hosts := abbreviate([name for name in names if name != current_host]):
            is_reschedule = request.change.kind == "reschedule"
            cause = "its request or a failed build excludes" if is_reschedule else "its request excludes"
            causes.append(f"{cause} {other_hosts}")
        return ", and ".join(causes)
