"""The aggregates and server groups in Nova's API database."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple, get_args

from shardsched.adapters.nova.mirror import host_labels
from shardsched.adapters.nova.mirror.readers.change_tracker import Copy
from shardsched.adapters.nova.mirror.readers.connections import Source, table
from shardsched.api.validation.requests import check_shard_name
from shardsched.conf.rules import check_overrides
from shardsched.db.mirror.claims import GroupMembership
from shardsched.model.errors import InvalidInput, quoted
from shardsched.model.inventory import SHARD_KEY, Aggregate, Inventory
from shardsched.model.request import Group, Policy, foreign_group_key


class Aggregates(NamedTuple):
    """Both are by name."""

    wanted: dict[str, Aggregate]
    uuids: dict[str, str]
    warnings: list[str]


class ApiCopy:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._aggregates = _copy("aggregates", "uuid name")
        self._hosts = _copy("aggregate_hosts", "aggregate_id host")
        self._metadata = _copy("aggregate_metadata", "aggregate_id key value")
        self._groups = _copy("instance_groups", "uuid")
        self._policies = _copy("instance_group_policy", "group_id policy rules")
        self._members = _copy("instance_group_member", "group_id instance_uuid")
        self._policy_of: dict[int, Any] = {}
        self._group_of: dict[str, int] = {}

    def refresh(self) -> tuple[bool, set[str]]:
        """Whether any aggregate changed, and the instances whose group did."""
        copies = (self._aggregates, self._hosts, self._metadata, self._groups, self._policies, self._members)
        found = self._source.snapshot(lambda connection: [copy.changes(connection) for copy in copies])
        *of_aggregates, _, policies, members = (copy.update(each) for copy, each in zip(copies, found, strict=True))
        for row in policies[0]:
            self._policy_of.pop(row.group_id, None)
        self._policy_of.update((row.group_id, row) for row in policies[1])
        for row in members[0]:
            self._group_of.pop(row.instance_uuid, None)
        self._group_of.update((row.instance_uuid, row.group_id) for row in members[1])
        regrouped = {row.instance_uuid for rows in members for row in rows}
        if ruled := {row.group_id for rows in policies for row in rows}:
            regrouped.update(instance for instance, group in self._group_of.items() if group in ruled)
        return any(before or after for before, after in of_aggregates), regrouped

    def membership(self, instance: str) -> GroupMembership | None:
        key = self._group_of.get(instance, -1)
        group, rule = self._groups.rows.get(key), self._policy_of.get(key)
        if group is None or rule is None or rule.policy not in get_args(Policy):
            return None
        return GroupMembership(foreign_group_key(group.uuid), Group(group.uuid, rule.policy, _host_limit(rule.rules)))

    def aggregates(self, last_good: Mapping[str, Mapping[str, str]]) -> Aggregates:
        """`last_good` is the metadata that the ledger has, by uuid. It stands in for a value that is not valid."""
        hosts: dict[int, set[str]] = {}
        for row in self._hosts.rows.values():
            hosts.setdefault(row.aggregate_id, set()).update([row.host] if row.host else ())
        metadata: dict[int, dict[str, str]] = {}
        for row in self._metadata.rows.values():
            metadata.setdefault(row.aggregate_id, {})[row.key] = row.value or ""
        found = Aggregates({}, {}, [])
        for key, row in sorted(self._aggregates.rows.items()):
            uuid = row.uuid or str(key)
            name = row.name if row.name and row.name not in found.wanted else uuid
            vetted = _vetted(name, metadata.get(key, {}), last_good.get(uuid, {}), found.warnings)
            found.wanted[name] = Aggregate(name, tuple(sorted(hosts.get(key, ()))), vetted)
            found.uuids[name] = uuid
        return found


def _copy(name: str, columns: str) -> Copy:
    key, *others = table(name, f"id {columns}").c
    return Copy(key, others)


def _host_limit(rules: str | None) -> int | None:
    try:
        return int(json.loads(rules or "{}")["max_server_per_host"])
    except (ValueError, LookupError, TypeError):
        return None


def _vetted(name: str, metadata: dict[str, str], last_good: Mapping[str, str], warnings: list[str]) -> dict[str, str]:
    good: dict[str, str] = {}
    # The shard first, since an override is valid only beside one.
    for key, value in sorted(metadata.items(), key=lambda entry: (entry[0] != SHARD_KEY, entry[0])):
        fault = _fault(name, key, value, good)
        if fault is None:
            good[key] = value
            continue
        outcome = "it is ignored"
        if key in last_good and _fault(name, key, last_good[key], good) is None:
            good[key], outcome = last_good[key], f"{quoted(last_good[key])} stays"
        warnings.append(
            f"the property {quoted(key)} of the aggregate {quoted(name)} is not valid, so {outcome}: {fault}"
        )
    return good


def _fault(name: str, key: str, value: str, good: Mapping[str, str]) -> str | None:
    shard = {SHARD_KEY: good[SHARD_KEY]} if SHARD_KEY in good else {}
    try:
        if key == SHARD_KEY:
            check_shard_name(value)
        host_labels.check(key, value)
        check_overrides(Inventory(aggregates=(Aggregate(name, metadata={**shard, key: value}),)))
    except InvalidInput as error:
        return error.cause
    return None
