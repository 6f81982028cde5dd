"""Finds values in an inventory that are valid but look like mistakes."""

import difflib
from collections.abc import Iterable, Iterator

import os_resource_classes  # type: ignore[import-untyped, unused-ignore]

from shardsched.model.errors import quoted
from shardsched.model.hosts import isolation
from shardsched.model.hosts.inventory import SHARD_KEY, ZONE_KEY, Aggregate, Host

# The most common of Placement's standard resource classes.
STANDARD_CLASSES = ("VCPU", "MEMORY_MB", "DISK_GB", "PCPU", "VGPU", "PGPU", "FPGA", "PCI_DEVICE", "SRIOV_NET_VF")


def check_hosts(hosts: Iterable[Host]) -> Iterator[str]:
    """Yield warnings about hosts. A suspicious resource class or trait is reported once, even if many hosts have it."""
    first_host_by_class: dict[str, str] = {}
    first_host_by_trait: dict[str, str] = {}
    for host in hosts:
        if host.name != host.name.strip():
            yield f"the host name {quoted(host.name)} has white space; did you mean {quoted(host.name.strip())}?"
        for name in host.resources:
            first_host_by_class.setdefault(name, host.name)
        for trait in host.traits:
            first_host_by_trait.setdefault(trait, host.name)
    for name, host_name in first_host_by_class.items():
        if suggestion := similar_standard_class(name):
            yield f"the host {quoted(host_name)} has the custom class {quoted(name)}; did you mean {suggestion!r}?"
    for trait, host_name in first_host_by_trait.items():
        if trait != trait.strip():
            yield f"the host {quoted(host_name)} has the trait {quoted(trait)}; did you mean {quoted(trait.strip())}?"


def check_aggregates(aggregates: Iterable[Aggregate]) -> Iterator[str]:
    for aggregate in aggregates:
        yield from isolation.find_mistakes(aggregate)
        for key in aggregate.metadata:
            normalized_key = key.strip().lower()
            has_letters_of_shard_key = set(normalized_key) == set(SHARD_KEY)  # For example "shards" or "shrad".
            prefix = f"the aggregate {quoted(aggregate.name)} has the key {quoted(key)}"
            if SHARD_KEY not in aggregate.metadata and has_letters_of_shard_key:
                yield f"{prefix} and no shard; did you mean {SHARD_KEY!r}?"
            elif ZONE_KEY not in aggregate.metadata and _resembles(normalized_key, ZONE_KEY):
                yield f"{prefix} and no zone; did you mean {ZONE_KEY!r}?"
            elif key != isolation.ISOLATED_KEY and _resembles(normalized_key, isolation.ISOLATED_KEY):
                yield f"{prefix}, which isolates nothing; did you mean {isolation.ISOLATED_KEY!r}?"


def _resembles(key: str, known_key: str) -> bool:
    return bool(difflib.get_close_matches(key, [known_key], cutoff=0.85))


def similar_standard_class(name: str) -> str | None:
    """If `name` looks like a misspelling of a standard resource class, return that class."""
    if name in os_resource_classes.STANDARDS or name.startswith("CUSTOM_"):
        return None
    return next(iter(difflib.get_close_matches(name.strip().upper()[:255], STANDARD_CLASSES, n=1, cutoff=0.7)), None)
