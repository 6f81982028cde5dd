"""Isolated shards, whose hosts take only the requests that a route sends there."""

from collections.abc import Iterable, Iterator
from typing import Final

from shardsched.model.errors import quoted
from shardsched.model.inventory import SHARD_KEY, Aggregate

ISOLATED_KEY: Final = "shardsched:isolated"


def means_isolated(value: str) -> bool:
    """Return whether a value of ISOLATED_KEY turns isolation on. A mistyped value does, so that it opens no host."""
    return value.strip().lower() != "false"


def is_isolated(aggregate: Aggregate) -> bool:
    return means_isolated(aggregate.metadata.get(ISOLATED_KEY, "false"))


def isolated_shards(aggregates: Iterable[Aggregate]) -> set[str]:
    """Return the isolated shards. One isolated aggregate isolates every host of its shard."""
    return {each.metadata[SHARD_KEY] for each in aggregates if is_isolated(each) and SHARD_KEY in each.metadata}


def find_mistakes(aggregate: Aggregate) -> Iterator[str]:
    """Yield a warning for each way in which the aggregate's ISOLATED_KEY may not do what the operator meant."""
    if not is_isolated(aggregate):
        return
    subject, value = f"the aggregate {quoted(aggregate.name)}", aggregate.metadata[ISOLATED_KEY]
    if value.strip().lower() != "true":
        yield f"{subject} has {ISOLATED_KEY}={quoted(value)}, which is neither true nor false, so it counts as true"
    if SHARD_KEY not in aggregate.metadata:
        yield f"{subject} is isolated but names no shard, so those of its hosts that are in no shard take nothing"
