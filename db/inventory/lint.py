"""Finds values in an inventory that are valid but look like mistakes."""

import difflib
from collections.abc import Iterable, Iterator

import os_resource_classes  # type: ignore[import-untyped, unused-ignore]

from shardsched.model.errors import quoted
from shardsched.model.hosts import isolation
from shardsched.model.hosts.inventory import SHARD_KEY, ZONE_KEY, Aggregate, Host

STANDARD_CLASSES = ("VCPU", "MEMORY_MB", "DISK_GB", "PCPU", "VGPU", "PGPU", "FPGA", "PCI_DEVICE", "SRIOV_NET_VF")


def check_hosts(hosts: Iterable[Host]) -> Iterator[str]:
    """Yield warnings about hosts. A suspicious resource class or trait is reported only for its first host."""
    classes: dict[str, str] = {}
    traits: dict[str, str] = {}
    for host in hosts:
        if host.name != host.name.strip():
            yield f"the host name {quoted(host.name)} has white space; did you mean {quoted(host.name.strip())}?"
        for name in host.resources:
            classes.setdefault(name, host.name)
        for trait in host.traits:
            traits.setdefault(trait, host.name)
    for name, example in classes.items():
        if meant := similar_standard_class(name):
            yield f"the host {quoted(example)} has the custom class {quoted(name)}; did you mean {meant!r}?"
    for trait, example in traits.items():
        if trait != trait.strip():
            yield f"the host {quoted(example)} has the trait {quoted(trait)}; did you mean {quoted(trait.strip())}?"


def check_aggregates(aggregates: Iterable[Aggregate]) -> Iterator[str]:
    for aggregate in aggregates:
        yield from isolation.find_mistakes(aggregate)
        for key in aggregate.metadata:
            folded = key.strip().lower()
            prefix = f"the aggregate {quoted(aggregate.name)} has the key {quoted(key)}"
            if SHARD_KEY not in aggregate.metadata and set(folded) == set(SHARD_KEY):
                yield f"{prefix} and no shard; did you mean {SHARD_KEY!r}?"
            elif ZONE_KEY not in aggregate.metadata and difflib.get_close_matches(folded, [ZONE_KEY], cutoff=0.85):
                yield f"{prefix} and no zone; did you mean {ZONE_KEY!r}?"
            elif key != isolation.ISOLATED_KEY and difflib.get_close_matches(folded, [isolation.ISOLATED_KEY], 1, 0.85):
                yield f"{prefix}, which isolates nothing; did you mean {isolation.ISOLATED_KEY!r}?"


def similar_standard_class(name: str) -> str | None:
    if name in os_resource_classes.STANDARDS or name.startswith("CUSTOM_"):
        return None
    return next(iter(difflib.get_close_matches(name.strip().upper()[:255], STANDARD_CLASSES, 1, 0.7)), None)
