"""From what each host says of its own membership, as a CSV row does, to whole aggregates."""

from collections.abc import Mapping
from typing import NamedTuple

from shardsched.model.errors import InvalidInput, quoted
from shardsched.model.inventory import DEFAULT_SHARD, SHARD_KEY, Aggregate, Inventory, Membership


class Regrouped(NamedTuple):
    aggregates: list[Aggregate]
    warnings: list[str]


def regroup(present: Mapping[str, Aggregate], inventory: Inventory, stated: Mapping[str, Membership]) -> Regrouped:
    """The aggregates that the statements touch, as they should now be. Other hosts and all metadata stay."""
    metadata = {name: aggregate.metadata for name, aggregate in present.items()}
    members = {name: set(aggregate.hosts) for name, aggregate in present.items()}
    now_in: dict[str, set[str]] = {}
    for name, hosts in members.items():
        for host in hosts.intersection(stated):
            now_in.setdefault(host, set()).add(name)
    touched: set[str] = set()
    warnings = []
    for index, host in enumerate(host.name for host in inventory.hosts):
        if host not in stated:
            continue
        before = now_in.get(host, set())
        try:
            after = _wanted(stated[host], before, metadata)
        except InvalidInput as fault:
            raise fault.within("hosts", index) from None
        for name in sorted(before - after):
            members[name].remove(host)
            if lost := sorted(set(metadata[name]) - {SHARD_KEY}):
                warnings.append(f"the host {host} left the aggregate {name}, and with it {', '.join(lost)}")
        for name in after:
            members.setdefault(name, set()).add(host)
        touched |= before | after
    changed = [Aggregate(name, tuple(sorted(members[name])), metadata.get(name, {})) for name in sorted(touched)]
    return Regrouped(changed, warnings)


def _wanted(stated: Membership, before: set[str], metadata: dict[str, dict[str, str]]) -> set[str]:
    def shard(name: str) -> str | None:
        return metadata.get(name, {}).get(SHARD_KEY)

    after = set(before if stated.aggregates is None else stated.aggregates)
    if not any(map(shard, after)):
        after |= set(filter(shard, before))
    if stated.shard is None or _shard_from({shard(name) for name in after}) == stated.shard:
        return after
    for name in stated.aggregates or ():
        if shard(name) not in (None, stated.shard):
            raise InvalidInput(f"the aggregate {quoted(name)} is in the shard {shard(name)}, not {stated.shard}")
    after = {name for name in after if shard(name) in (None, stated.shard)}
    if stated.shard != DEFAULT_SHARD and not any(map(shard, after)):
        after.add(_home(stated.shard, metadata))
    return after


def _shard_from(named: set[str | None]) -> str | None:
    shards = named - {None}
    return shards.pop() if len(shards) == 1 else DEFAULT_SHARD


def _home(shard: str, metadata: dict[str, dict[str, str]]) -> str:
    """The aggregate named after the shard. Joining any other would give the host its zone and tenants too."""
    name = shard
    while metadata.setdefault(name, {SHARD_KEY: shard}).get(SHARD_KEY) != shard:
        name = f"shard-{name}"
    return name
