"""Reads what a worker needs from the ledger (the database) before it decides a batch of requests."""

from collections.abc import Sequence

from shardsched.constraints.registry import dependencies_of
from shardsched.db.ledger import Ledger
from shardsched.model.queue.nominees import Nominees
from shardsched.model.quotas import Quotas, QuotaUsage
from shardsched.model.requests.request import Request
from shardsched.shards.state.shard_state import ShardState


class BatchStateReader:
    """Reads the ledger, and adds the worker's uncommitted plans to what it reads. Callers hold the worker's lock."""

    def __init__(self, ledger: Ledger, state: ShardState) -> None:
        self._ledger, self._state = ledger, state
        self.member_cache = ledger.member_cache()  # The worker also passes this cache to the commit.

    def refresh_table(self, requests: Sequence[Request]) -> None:
        """Refresh the host table, and give it the instances that the requests' rules depend on.

        Call this after the requests have arrived, so that a refusal is never based on older state.
        """
        self._state.refresh()
        hosts, assumed = self._state.hosts, self._state.assumed
        dependent = [request for request in requests if dependencies_of(request).depends_on_other_instances]
        self.member_cache = self._ledger.member_cache(self.member_cache)
        with assumed.lock:
            groups, counts = self._ledger.related_instances(dependent, self.member_cache)
            assumed_plans = assumed.plans if dependent else []
        hosts.set_groups(groups)
        hosts.set_topology_counts(counts)
        for plan in assumed_plans:
            for selection in plan.selections:
                hosts.add_related(selection.node, plan.request)
        # Nominees are queued requests that wait for preempted instances to leave. They are not read for a request from
        # an adapter (a front end for another system, such as Nova), because an adapter's ledger has no queue.
        needs_nominees = any(not request.is_from_adapter for request in dependent)
        hosts.nominees = Nominees(self._ledger.queue.nominees() if needs_nominees else ())

    def quota_usage(self, quotas: Quotas) -> QuotaUsage:
        if not quotas:
            return QuotaUsage({}, {})
        with self._state.assumed.lock:
            usage = self._ledger.quota_usage(quotas)
            usage.spend(plan.request for plan in self._state.assumed.plans)
        usage.reserve(list({each.request.id: each.request for each in self._ledger.queue.nominees()}.values()))
        return usage
