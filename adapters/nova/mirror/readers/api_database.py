"""Cache of the aggregates, server groups and host mappings in Nova's API database."""

import json
from typing import Any, get_args

from shardsched.adapters.nova.databases.connections import SourceDatabase
from shardsched.adapters.nova.databases.schemas import API
from shardsched.adapters.nova.mirror.readers.change_tracker import DirtySet, ReadScope, TableCache
from shardsched.adapters.nova.mirror.readers.write_times import WriteTimes, read_write_times
from shardsched.db.mirror.claims import GroupMembership
from shardsched.model.hosts.inventory import Aggregate
from shardsched.model.requests.request import Group, Policy, external_group_key


class ApiCache:
    def __init__(self, source: SourceDatabase) -> None:
        self.source = source
        self._aggregates = _cache_table("aggregates")
        self._hosts = _cache_table("aggregate_hosts")
        self._metadata = _cache_table("aggregate_metadata")
        self._groups = _cache_table("instance_groups")
        self._policies = _cache_table("instance_group_policy")
        self._members = _cache_table("instance_group_member")
        self._host_mappings = _cache_table("host_mappings")
        self._mapped_hosts: set[str] | None = None
        self._policy_by_group: dict[int, Any] = {}
        self._group_by_instance: dict[str, int] = {}

    def refresh(self, dirty: DirtySet, scope: ReadScope) -> set[str]:
        """Read the changes, and add what they affect to `dirty`. Return the hosts whose cell mapping may differ."""
        times = read_write_times(self.source) if scope.skips_idle_tables else {}
        self._refresh_aggregates_and_groups(dirty, times)
        # A quick pass is a partial sync that a request waits for, so it must be short. It skips the host mappings,
        # unless they were never read, because no scheduling decision depends on them.
        return set() if scope.is_quick_pass and self._mapped_hosts is not None else self._refresh_host_mappings(times)

    def _refresh_aggregates_and_groups(self, dirty: DirtySet, times: WriteTimes) -> None:
        caches = (self._aggregates, self._hosts, self._metadata, self._groups, self._policies, self._members)
        changes = self.source.snapshot(lambda connection: [cache.read_changes(connection, times) for cache in caches])
        updates = map(TableCache.update, caches, changes)
        *aggregate_updates, _, (old_policies, new_policies), (old_members, new_members) = updates
        dirty.aggregates_changed |= any(old_rows or new_rows for old_rows, new_rows in aggregate_updates)
        for row in old_policies:
            self._policy_by_group.pop(row.group_id, None)
        self._policy_by_group.update((row.group_id, row) for row in new_policies)
        for row in old_members:
            self._group_by_instance.pop(row.instance_uuid, None)
        self._group_by_instance.update((row.instance_uuid, row.group_id) for row in new_members)
        dirty.instances.update(row.instance_uuid for row in (*old_members, *new_members))
        if group_ids := {row.group_id for row in (*old_policies, *new_policies)}:
            dirty.instances.update(uuid for uuid, group_id in self._group_by_instance.items() if group_id in group_ids)

    def _refresh_host_mappings(self, times: WriteTimes) -> set[str]:
        changes = self.source.snapshot(lambda connection: self._host_mappings.read_changes(connection, times))
        old_rows, new_rows = self._host_mappings.update(changes)
        if old_rows or new_rows or self._mapped_hosts is None:
            self._mapped_hosts = {row.host for row in self._host_mappings.rows.values()}
        return {row.host for row in (*old_rows, *new_rows)}

    def is_mapped(self, host: str) -> bool:
        return host in (self._mapped_hosts or ())

    def membership(self, instance: str) -> GroupMembership | None:
        group_id = self._group_by_instance.get(instance, -1)
        group, row = self._groups.rows.get(group_id), self._policy_by_group.get(group_id)
        if group is None or row is None or row.policy not in get_args(Policy):
            return None
        return GroupMembership(external_group_key(group.uuid), Group(group.uuid, row.policy, _max_per_host(row.rules)))

    def aggregates(self) -> dict[str, Aggregate]:
        """Return the aggregates by uuid. The uuid replaces a name that is missing or already taken."""
        hosts: dict[int, set[str]] = {}
        for row in self._hosts.rows.values():
            hosts.setdefault(row.aggregate_id, set()).update([row.host] if row.host else ())
        metadata: dict[int, dict[str, str]] = {}
        for row in self._metadata.rows.values():
            metadata.setdefault(row.aggregate_id, {})[row.key] = row.value or ""
        aggregates: dict[str, Aggregate] = {}
        names: set[str] = set()
        for row_id, row in sorted(self._aggregates.rows.items()):
            uuid = row.uuid or str(row_id)
            name = row.name if row.name and row.name not in names else uuid
            names.add(name)
            aggregates[uuid] = Aggregate(name, tuple(sorted(hosts.get(row_id, ()))), metadata.get(row_id, {}))
        return aggregates


def _cache_table(name: str) -> TableCache:
    key, *columns = API.table(name).c
    return TableCache(key, columns)


def _max_per_host(rules: str | None) -> int | None:
    try:
        return int(json.loads(rules or "{}")["max_server_per_host"])
    except (ValueError, LookupError, TypeError):
        return None
