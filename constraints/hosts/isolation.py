"""The hosts of an isolated shard take only the requests whose route leads to that shard.

An operator isolates a shard or a host with the aggregate metadata `shardsched:isolated`. An isolated host takes no
requests at all while it is in several shards or in none.
"""

from shardsched.constraints.base import SimpleConstraint
from shardsched.engine.columns import Mask
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts import isolation
from shardsched.model.requests.overrides import Waiver
from shardsched.model.requests.request import Request
from shardsched.model.text.phrases import abbreviate


class UnambiguousShard(SimpleConstraint):
    """Rejects an isolated host that is in several shards or in none, even if an administrator forces the host."""

    name = "isolation"
    reads_use = False  # The filter does not read resource usage, so its result is cached.
    blocks_only_new_instances = True
    waived_by = frozenset({Waiver.SHRINK})  # The check is skipped for a resize that only shrinks the instance.

    def applies_to_hosts(self, hosts: HostTable, request: Request) -> bool:
        return not self.passes(hosts, request).all()

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.where(UnambiguousShard, lambda node: not isolation.is_isolated_but_not_in_one_shard(node))

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return "each is isolated, and takes nothing until its aggregates name exactly one shard"

    def reason_for_host(self, hosts: HostTable, request: Request, row: int) -> str:
        aggregates = abbreviate(hosts.nodes[row].aggregates) or "none"
        return f"it is isolated, and takes nothing until its aggregates ({aggregates}) name exactly one shard"


class RoutedToIsolatedShard(SimpleConstraint):
    """Rejects a shard's isolated hosts if the request's route does not lead to that shard.

    A request tries a shard outside its route only if it names a host in that shard, or moves an instance that is in
    that shard. The shard is then the request's `unrouted_shard`.
    """

    name = "isolation"
    reads_use = False
    # The check is skipped for a forced host, and for a resize that only shrinks the instance. It is not skipped for a
    # rebuild, because the new image may give the request another route.
    waived_by = frozenset({Waiver.FORCED_HOST, Waiver.SHRINK})

    def applies_to_hosts(self, hosts: HostTable, request: Request) -> bool:
        return request.overrides.unrouted_shard is not None and not self.passes(hosts, request).all()

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        shard = request.overrides.unrouted_shard
        return hosts.where((RoutedToIsolatedShard, shard), lambda node: isolation.isolated_shard_of(node) != shard)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return f"the shard {request.overrides.unrouted_shard} is isolated, and the request's route does not lead to it"
