"""The request's `host`: only the named host passes."""

from shardsched.constraints.base import SimpleConstraint
from shardsched.engine.columns import Mask
from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import quoted, suggestion
from shardsched.model.requests.request import Request

# Finding a similar host name to suggest delays other requests, so it is skipped in shards with more hosts than this.
_MAX_HOSTS_FOR_SUGGESTION = 1000


class RequestedHost(SimpleConstraint):
    name = "host"
    reads_use = False  # The filter does not read resource usage, so its result is cached.
    waived_by = frozenset()  # No request may skip this rule.

    def applies(self, request: Request) -> bool:
        return request.host is not None

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.named([request.host or ""])

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        should_suggest_similar_name = len(hosts) <= _MAX_HOSTS_FOR_SUGGESTION and not self.passes(hosts, request).any()
        names = (node.host for node in hosts.nodes) if should_suggest_similar_name else ()
        return f"none is named {quoted(request.host)}{suggestion(request.host or '', names)}"

    def reason_for_host(self, hosts: HostTable, request: Request, row: int) -> str:
        return f"the request names the host {quoted(request.host)}"
