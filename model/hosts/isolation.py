"""Finds the isolated shards and hosts. They accept only the requests that a route sends to their shard."""

from collections.abc import Collection, Iterable, Iterator
from typing import Final

from shardsched.model.errors import quoted
from shardsched.model.hosts.fleet import Metadata, Node
from shardsched.model.hosts.inventory import DEFAULT_SHARD, SHARD_KEY, Aggregate

ISOLATED_KEY: Final = "shardsched:isolated"


def means_isolated(value: str) -> bool:
    """Return whether a value of ISOLATED_KEY turns isolation on.

    Any value other than "false" turns it on, so that a typing mistake never opens a host to all requests.
    """
    return value.strip().lower() != "false"


def is_isolated(aggregate: Aggregate) -> bool:
    return means_isolated(aggregate.metadata.get(ISOLATED_KEY, "false"))


def isolated_shards(aggregates: Iterable[Aggregate]) -> set[str]:
    """Return the isolated shards. One isolated aggregate isolates every host of its shard."""
    return {each.metadata[SHARD_KEY] for each in aggregates if is_isolated(each) and SHARD_KEY in each.metadata}


def is_host_isolated(metadata: Metadata, isolated_shard_names: Collection[str]) -> bool:
    """Return whether a host with this aggregate metadata is in an isolated aggregate or in an isolated shard."""
    return _has_isolated_aggregate(metadata) or any(shard in isolated_shard_names for shard in _shards_named(metadata))


def is_isolated_but_not_in_one_shard(node: Node) -> bool:
    """Return whether the node is isolated although its aggregates name several shards, or none."""
    shard_count = len(node.metadata.get(SHARD_KEY, ()))
    return node.is_isolated and (shard_count > 1 or (not shard_count and _has_isolated_aggregate(node.metadata)))


def isolated_shard_of(node: Node) -> str | None:
    """Return an isolated node's shard. Return None if the node is not isolated, or is not in exactly one shard."""
    if not node.is_isolated or is_isolated_but_not_in_one_shard(node):
        return None
    return min(_shards_named(node.metadata))


def find_mistakes(aggregate: Aggregate) -> Iterator[str]:
    """Yield a warning for each way in which the aggregate's ISOLATED_KEY may not do what the operator meant."""
    if not is_isolated(aggregate):
        return
    subject, value = f"the aggregate {quoted(aggregate.name)}", aggregate.metadata[ISOLATED_KEY]
    if value.strip().lower() != "true":
        yield f"{subject} has {ISOLATED_KEY}={quoted(value)}, which is neither true nor false, so it counts as true"
    if SHARD_KEY not in aggregate.metadata:
        yield f"{subject} is isolated but names no shard, so its hosts get no instances until they are in a shard"


def _has_isolated_aggregate(metadata: Metadata) -> bool:
    return any(map(means_isolated, metadata.get(ISOLATED_KEY, ())))


def _shards_named(metadata: Metadata) -> Collection[str]:
    return metadata.get(SHARD_KEY) or (DEFAULT_SHARD,)
