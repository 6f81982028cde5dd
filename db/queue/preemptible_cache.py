"""Caches the instances that preemption may choose from, so that a worker reads only what has changed."""

import math
from collections.abc import Mapping
from itertools import chain
from typing import NamedTuple

import sqlalchemy as sa

from shardsched.db.nodes import changelog
from shardsched.db.nodes.changelog import EntryKind
from shardsched.db.queue import disruptions, preemptible
from shardsched.db.sql.database import Database
from shardsched.model.hosts.fleet import PlacedInstance
from shardsched.model.queue.disruption_budgets import DisruptionStatus


class PreemptionCandidates(NamedTuple):
    """The instances that might be preempted, with the other members of their gangs, and the limits on choosing them."""

    instances: list[PlacedInstance]
    notified_victims: disruptions.NotifiedVictims
    budget_statuses: dict[str, DisruptionStatus]


class PreemptibleCache:
    """Caches a shard's instances whose priority is below the highest preemptor priority so far. It is not thread-safe.

    A node is read again when the changelog shows that one of its claims was added or removed, or that the request
    stored with one of its claims has changed.
    The changelog does not show that a claim was confirmed, so the cached `state` and `is_confirmed` may be out of date.
    """

    def __init__(self, database: Database, shard: str) -> None:
        self._database, self._shard = database, shard
        self._cursors: Mapping[str, int] | None = None  # The last entry that was read from each changelog stream.
        self._below_priority = -math.inf
        self._by_node: dict[int, list[PlacedInstance]] = {}

    def candidates(self, priority: int) -> PreemptionCandidates:
        """Return the candidates for a preemptor of this priority. Provisional instances are left out."""

        def read(connection: sa.Connection) -> PreemptionCandidates:
            self._refresh(connection, priority)
            # An instance is provisional while its permit and bind plugins are still running.
            provisional = preemptible.provisional_instances(connection)
            cached = chain.from_iterable(self._by_node.values())
            lower_priority = [it for it in cached if it.request.priority < priority and it.instance not in provisional]
            instances = preemptible.add_gang_members(connection, lower_priority)
            with_budget = (placed.request for placed in instances if placed.request.disruption_budget)
            budgets = {key for request in with_budget if (key := request.budget_key)}
            notified = disruptions.notified_victims(connection)
            return PreemptionCandidates(instances, notified, disruptions.read_statuses(connection, budgets))

        return self._database.snapshot(read)

    def _refresh(self, connection: sa.Connection, priority: int) -> None:
        # The number of the last entry in each stream of the shard's changelog.
        heads = changelog.heads(connection, self._shard)
        cursors = self._cursors if priority <= self._below_priority else None
        changed = changelog.changed_nodes(connection, self._shard, cursors, heads)
        node_ids = None if EntryKind.EVERYTHING in changed else set(chain.from_iterable(changed.values()))
        below_priority = max(priority, self._below_priority)
        instances = preemptible.find_below_priority(connection, self._shard, below_priority, node_ids)
        # The cache changes only after the last statement, so a failed read leaves it consistent with its cursors.
        for node_id in list(self._by_node) if node_ids is None else node_ids:
            self._by_node.pop(node_id, None)
        for placed in instances:
            self._by_node.setdefault(placed.node_id, []).append(placed)
        self._cursors, self._below_priority = heads, below_priority
