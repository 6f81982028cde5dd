"""Caches which hosts the instances are on, for each large server group and for each set of instance labels.

A batch of requests may depend on most of the fleet's instances, and reading a row for each instance would cost more
than scheduling. The database therefore returns the node ids of a label set or a server group as one string, which it
builds from an index alone. Caching the result makes a single request with affinity up to twice as fast (see
"Optimizations" in docs/performance.md).
"""

import sys
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain

import sqlalchemy as sa

from shardsched.db.affinity import changed_hosts, label_index
from shardsched.db.affinity.changed_hosts import NODE_IDS, parse_node_ids
from shardsched.db.claim_states import MAIN_SLOT
from shardsched.db.documents import decode_attributes
from shardsched.db.nodes import changelog
from shardsched.db.schema import claims, fleet, nodes
from shardsched.db.sql.database import rows_among
from shardsched.model.hosts.fleet import GroupMembers
from shardsched.model.hosts.plan import Plan
from shardsched.model.labels.host_labels import HostLabels

# A dummy key that pads each IN list. With only one key in the list, MariaDB sorts the rows and takes ten times as long.
_NO_KEY = ""
# Reading one changed node's claims costs about as much as reading this many members from the index.
_MEMBERS_PER_CHANGED_NODE = 150
# The column `kind` has the key of the claim's label set.
_NODES_BY_LABEL_SET = sa.select(claims.c.kind, NODE_IDS).group_by(claims.c.kind)
_GROUP_BY = (claims.c.group_key, claims.c.group_rule)
# Each claim of an instance has a different `slot`, and MAIN_SLOT (the current placement) sorts first. So the largest
# slot shows whether any member has a second claim, such as a move's target.
_NODES_BY_GROUP = sa.select(*_GROUP_BY, NODE_IDS, sa.func.max(claims.c.slot)).group_by(*_GROUP_BY)
_FLEET_VERSION = sa.select(fleet.c.version)
_HOSTS = sa.select(nodes.c.id, nodes.c.host, nodes.c.shard, nodes.c.facts)
_CHANGED = sa.select(nodes.c.id).where(nodes.c.version > sa.bindparam("since"))


class HostLabelCache:
    """Caches the host, shard and labels of nodes in any shard, for counting instances by domain.

    Threads share one cache. Entries are replaced but never removed, so a lookup needs no lock.
    """

    def __init__(self) -> None:
        self.host_of: dict[int, str] = {}
        self.shard_of: dict[str, str] = {}
        self.labels = HostLabels()
        self._version = 0
        self._lock = threading.Lock()

    def load(self, connection: sa.Connection, node_ids: Iterable[int] = (), hosts: Iterable[str] = ()) -> None:
        """Add the given nodes and hosts to the cache if they exist, and refresh the entries that have changed."""
        with self._lock:
            # Inventory changes commit one at a time with increasing versions, so reading past `_version` misses none.
            version: int = connection.execute(_FLEET_VERSION).scalar_one()
            to_read = set(node_ids).difference(self.host_of)
            if version < self._version:
                # The database was restored from a backup.
                to_read.update(self.host_of)
            elif version > self._version and self.host_of:
                to_read.update(self.host_of.keys() & connection.scalars(_CHANGED, {"since": self._version}).all())
            rows = rows_among(connection, _HOSTS, nodes.c.id, to_read)
            rows += rows_among(connection, _HOSTS, nodes.c.host, list(set(hosts).difference(self.shard_of)))
            if rows:
                # A worker's host table interns host names too, so lookups there need not compare characters.
                labels = {sys.intern(row.host): decode_attributes(row.facts).labels for row in rows}
                self.labels = self.labels.with_labels(labels)
            for node_id, name, shard, _ in rows:
                host = sys.intern(name)
                self.shard_of[host], self.host_of[node_id] = shard, host
            self._version = version


class MemberCache:
    """One worker's cache of member counts by host. It returns copies, and does not see uncommitted claims.

    Every transaction that adds or removes a member also lists the member's node in the changelog. The changelog
    consists of separately numbered streams, and a stream's "head" is its last sequence number. Before each lookup, the
    cache reads the heads, and recounts the hosts that were listed since the previous lookup. It does so even for the
    lookup that a claim transaction makes under its locks. A recount may include commits that are newer than the heads.
    The next lookup recounts those commits' hosts. The worker's own commits are added to the cache without a recount.
    """

    def __init__(self, hosts: HostLabelCache) -> None:
        self.host_cache, self.created_at = hosts, time.monotonic()
        # Callers hold this lock, because one batch may use the cache to commit while the next uses it to decide.
        self.lock = threading.Lock()
        self._heads: changed_hosts.Heads = set()
        self._unloaded_node_ids: set[int] = set()
        self._label_sets: dict[str, dict[str, int]] = {}
        self._groups: dict[str, GroupMembers | None] = {}  # None marks a group that `read_groups` omits.

    def read_label_sets(self, connection: sa.Connection, keys: Collection[str]) -> dict[str, dict[str, int]]:
        """Return the instance count on each host, for each of the label sets that has instances."""
        if missing := self._missing_keys(connection, keys, self._label_sets):
            rows = rows_among(connection, _NODES_BY_LABEL_SET, claims.c.kind, [*missing, _NO_KEY])
            counts = self._by_host(connection, {key: parse_node_ids(text) for key, text in rows})
            self._label_sets |= {key: counts.get(key, {}) for key in missing}
        return {key: by_host.copy() for key in keys if (by_host := self._label_sets[key])}

    def read_groups(self, connection: sa.Connection, keys: Collection[str]) -> dict[str, GroupMembers]:
        """Return each group's members. `shard_of` is left empty, because `host_cache` has the shards.

        A group is omitted if a member may have two claims, as during a move, because the cache would count both. It is
        also omitted if its members have different policies, because a change to one member could then change the
        group's policy.
        """
        if missing := self._missing_keys(connection, keys, self._groups):
            self._groups |= dict.fromkeys(missing) | self._query_groups(connection, missing)
        entries = ((key, self._groups[key]) for key in keys)
        return {key: GroupMembers(group.by_host.copy(), rule=group.rule) for key, group in entries if group}

    def add_committed(self, plans: Sequence[Plan], shard: str, stream: str, head: int) -> None:
        """Add the worker's own plans, which were committed just after entry number `head` of its changelog stream."""
        if any(plan.request.may_have_claims for plan in plans) or (shard, stream, head) not in self._heads:
            # If the plans may have replaced other claims, adding the plans would give wrong counts.
            # If the cached head of this stream is not `head`, the database may have been restored from a backup, which
            # lowers its heads. The plans' commit could then raise the database's heads to exactly the cached ones. The
            # next lookup would see no change, and would trust the counts from before the restore.
            self._clear()
            return
        self._heads ^= {(shard, stream, head), (shard, stream, head + 1)}
        for plan in plans:
            request, label_set_key = plan.request, label_index.key_of(plan.request)
            if label_set_key in self._label_sets or request.group_key in self._groups:
                policy = request.group.rule if request.group else None
                self._unloaded_node_ids.update([selection.node.id for selection in plan.selections])
                hosts = [selection.node.host for selection in plan.selections]
                self._add(hosts, label_set_key, request.group_key, policy)

    def _add(self, hosts: list[str], label_set_key: str | None, group_key: str | None, policy: str | None) -> None:
        """Count one instance for each item of `hosts`."""
        if label_set_key and (by_host := self._label_sets.get(label_set_key)) is not None:
            _increment(by_host, hosts)
        if hosts and group_key and (group := self._groups.get(group_key)):
            if group.by_host and group.rule != policy:
                del self._groups[group_key]
            else:
                _increment(group.by_host, hosts)
                group.rule = policy

    def _missing_keys(self, connection: sa.Connection, keys: Collection[str], cache: Collection[str]) -> list[str]:
        """Bring the cache up to date, and then return the keys that are not in `cache`."""
        if not keys:
            return []
        if (heads := changelog.all_heads(connection)) != self._heads:
            self._catch_up(connection, heads)
            self._heads = heads
        if self._unloaded_node_ids:
            self.host_cache.load(connection, self._unloaded_node_ids)
            self._unloaded_node_ids.clear()
        return [key for key in keys if key not in cache]

    def _clear(self) -> None:
        self._label_sets.clear()
        self._groups.clear()
        self._unloaded_node_ids.clear()

    def _catch_up(self, connection: sa.Connection, heads: changed_hosts.Heads) -> None:
        size = sum(map(len, self._label_sets.values())) + sum(len(it.by_host) for it in self._groups.values() if it)
        max_nodes = size // _MEMBERS_PER_CHANGED_NODE
        changed = changed_hosts.read(connection, self._heads, heads, max_nodes) if max_nodes else None
        if changed is None:
            self._clear()
            return
        counted = [it for it in changed.members if it.label_set_key in self._label_sets or it.group_key in self._groups]
        if counted:
            self.host_cache.load(connection, chain.from_iterable(members.node_ids for members in counted))
        self._forget_hosts(changed.names)
        for label_set_key, group_key, policy, has_extra_claim, node_ids in counted:
            # If a move was confirmed after the heads were read, the cache may now count the moved member on both hosts,
            # with no sign of a move. Hard affinity must know whether a move splits the group, because it then refuses
            # new members. So if a group has hard affinity, or a member with a second claim, drop the group from the
            # cache. The group is then read again in one statement.
            if group_key and (has_extra_claim or (policy or "").startswith("affinity")):
                self._groups.pop(group_key, None)
            self._add(self._hosts_of(node_ids), label_set_key, group_key, policy)

    def _forget_hosts(self, hosts: set[str]) -> None:
        """Remove the members on these hosts. Also forget which groups were omitted, as the reason may be gone."""
        for by_host in (*self._label_sets.values(), *(group.by_host for group in self._groups.values() if group)):
            for host in by_host.keys() & hosts:
                del by_host[host]
        for key, group in list(self._groups.items()):
            if group is None:
                del self._groups[key]
            elif not group.by_host:
                group.rule = None

    def _query_groups(self, connection: sa.Connection, keys: Sequence[str]) -> dict[str, GroupMembers]:
        rows = rows_among(connection, _NODES_BY_GROUP, claims.c.group_key, [*keys, _NO_KEY])
        nodes_of: dict[str, list[int]] = {key: [] for key in keys}
        rules: dict[str, str | None] = {}
        for key, rule, text, last_slot in rows:
            if key in rules or last_slot != MAIN_SLOT:
                nodes_of.pop(key, None)
            else:
                nodes_of[key] = parse_node_ids(text)
            rules[key] = rule
        by_group = self._by_host(connection, nodes_of)
        return {key: GroupMembers(by_host, rule=rules.get(key)) for key, by_host in by_group.items()}

    def _by_host(self, connection: sa.Connection, nodes_of: Mapping[str, list[int]]) -> dict[str, dict[str, int]]:
        """Turn each list of members' node ids into a count by host. This also loads those hosts into `host_cache`."""
        if any(nodes_of.values()):
            self.host_cache.load(connection, chain.from_iterable(nodes_of.values()))
        return {key: _count_hosts(self._hosts_of(node_ids)) for key, node_ids in nodes_of.items()}

    def _hosts_of(self, node_ids: Iterable[int]) -> list[str]:
        # A node that was just removed has no host here, and its claims are gone too.
        return list(filter(None, map(self.host_cache.host_of.get, node_ids)))


def _increment(by_host: dict[str, int], hosts: Iterable[str]) -> None:
    for host in hosts:
        by_host[host] = by_host.get(host, 0) + 1


def _count_hosts(hosts: list[str]) -> dict[str, int]:
    """Count how often each host occurs. The usual case of one instance per host takes a faster path."""
    once = dict.fromkeys(hosts, 1)
    return once if len(once) == len(hosts) else dict(Counter(hosts))
