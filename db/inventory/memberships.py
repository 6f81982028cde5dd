"""Computes each aggregate's host list from input in which each host names its aggregates, such as CSV rows."""

from collections.abc import Mapping

from shardsched.model.errors import InvalidInput, quoted
from shardsched.model.hosts.inventory import DEFAULT_SHARD, SHARD_KEY, Aggregate, Inventory, Membership


def apply_memberships(
    stored_by_name: Mapping[str, Aggregate], inventory: Inventory, membership: Mapping[str, Membership]
) -> tuple[list[Aggregate], list[str]]:
    """Return the new state of the affected aggregates, and warnings. Other hosts and all metadata are unchanged."""
    metadata = {name: aggregate.metadata for name, aggregate in stored_by_name.items()}
    members = {name: set(aggregate.hosts) for name, aggregate in stored_by_name.items()}
    current: dict[str, set[str]] = {}
    for name, hosts in members.items():
        for host in hosts.intersection(membership):
            current.setdefault(host, set()).add(name)
    affected_names: set[str] = set()
    warnings = []
    for index, host in enumerate(host.name for host in inventory.hosts):
        if host not in membership:
            continue
        before = current.get(host, set())
        try:
            after = _new_aggregates(membership[host], before, metadata)
        except InvalidInput as error:
            raise error.under_path("hosts", index) from None
        for name in sorted(before - after):
            members[name].remove(host)
            if lost := sorted(set(metadata[name]) - {SHARD_KEY}):
                warnings.append(f"the host {host} left the aggregate {name}, and with it {', '.join(lost)}")
        for name in after:
            members.setdefault(name, set()).add(host)
        affected_names |= before | after
    changed = [Aggregate(name, tuple(sorted(members[name])), metadata.get(name, {})) for name in sorted(affected_names)]
    return changed, warnings


def _new_aggregates(membership: Membership, before: set[str], metadata: dict[str, dict[str, str]]) -> set[str]:
    def shard(name: str) -> str | None:
        return metadata.get(name, {}).get(SHARD_KEY)

    after = set(before if membership.aggregates is None else membership.aggregates)
    if not any(map(shard, after)):
        after |= set(filter(shard, before))
    shards = {shard(name) for name in after} - {None}
    resulting_shard = next(iter(shards)) if len(shards) == 1 else DEFAULT_SHARD
    if membership.shard in (None, resulting_shard):
        return after
    for name in membership.aggregates or ():
        if shard(name) not in (None, membership.shard):
            raise InvalidInput(f"the aggregate {quoted(name)} is in the shard {shard(name)}, not {membership.shard}")
    after = {name for name in after if shard(name) in (None, membership.shard)}
    if membership.shard != DEFAULT_SHARD and not any(map(shard, after)):
        after.add(_shard_aggregate(membership.shard, metadata))
    return after


def _shard_aggregate(shard: str, metadata: dict[str, dict[str, str]]) -> str:
    """Return the aggregate named after the shard. Joining any other could also change the host's zone or tenants."""
    name = shard
    while metadata.setdefault(name, {SHARD_KEY: shard}).get(SHARD_KEY) != shard:
        name = f"shard-{name}"
    return name
