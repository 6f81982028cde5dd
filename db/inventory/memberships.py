"""Computes each aggregate's host list from input in which each host names its aggregates, such as CSV rows."""

from collections.abc import Mapping

from shardsched.model.errors import InvalidInput, quoted
from shardsched.model.hosts.inventory import DEFAULT_SHARD, SHARD_KEY, Aggregate, HostMembership, Inventory


def apply_memberships(
    stored_by_name: Mapping[str, Aggregate], inventory: Inventory, memberships: Mapping[str, HostMembership]
) -> tuple[list[Aggregate], list[str]]:
    """Return the new state of the affected aggregates, and warnings.

    `memberships` maps a host to the shard and aggregates that it should be in. Other hosts are not changed, and
    neither is the metadata of existing aggregates.
    """
    metadata = {name: aggregate.metadata for name, aggregate in stored_by_name.items()}
    members = {name: set(aggregate.hosts) for name, aggregate in stored_by_name.items()}
    aggregates_by_host: dict[str, set[str]] = {}
    for name, hosts in members.items():
        for host in hosts.intersection(memberships):
            aggregates_by_host.setdefault(host, set()).add(name)
    affected_names: set[str] = set()
    warnings = []
    for index, host in enumerate(host.name for host in inventory.hosts):
        if host not in memberships:
            continue
        before = aggregates_by_host.get(host, set())
        try:
            after = _new_aggregates(memberships[host], before, metadata)
        except InvalidInput as error:
            raise error.under_path("hosts", index) from None
        for name in sorted(before - after):
            members[name].remove(host)
            if lost_keys := sorted(set(metadata[name]) - {SHARD_KEY}):
                warnings.append(f"the host {host} left the aggregate {name}, which sets {', '.join(lost_keys)}")
        for name in after:
            members.setdefault(name, set()).add(host)
        affected_names |= before | after
    changed = [Aggregate(name, tuple(sorted(members[name])), metadata.get(name, {})) for name in sorted(affected_names)]
    return changed, warnings


def _new_aggregates(membership: HostMembership, before: set[str], metadata: dict[str, dict[str, str]]) -> set[str]:
    """Return the names of the aggregates that a host should be in. `before` has the names of its current ones."""

    def shard_of(aggregate_name: str) -> str | None:
        return metadata.get(aggregate_name, {}).get(SHARD_KEY)

    after = set(before if membership.aggregates is None else membership.aggregates)
    # If none of the new aggregates names a shard, the host keeps its shard. To do so, it stays in each old aggregate
    # that names a shard.
    if not any(map(shard_of, after)):
        after |= set(filter(shard_of, before))
    shards = {shard_of(name) for name in after} - {None}
    resulting_shard = next(iter(shards)) if len(shards) == 1 else DEFAULT_SHARD
    if membership.shard in (None, resulting_shard):
        return after
    # The input names a different shard. The host must leave other shards' aggregates, and be in an aggregate that sets
    # the named shard. The default shard needs no aggregate.
    for name in membership.aggregates or ():
        if shard_of(name) not in (None, membership.shard):
            raise InvalidInput(f"the aggregate {quoted(name)} is in the shard {shard_of(name)}, not {membership.shard}")
    after = {name for name in after if shard_of(name) in (None, membership.shard)}
    if membership.shard != DEFAULT_SHARD and not any(map(shard_of, after)):
        after.add(_shard_aggregate(membership.shard, metadata))
    return after


def _shard_aggregate(shard: str, metadata: dict[str, dict[str, str]]) -> str:
    """Return the name of the aggregate that is named after the shard, and add it to `metadata` if it is new.

    No other aggregate of the shard is used, because joining it could also change the host's zone or tenants. If an
    aggregate outside the shard already has the name, the name gets the prefix "shard-".
    """
    name = shard
    while metadata.setdefault(name, {SHARD_KEY: shard}).get(SHARD_KEY) != shard:
        name = f"shard-{name}"
    return name
