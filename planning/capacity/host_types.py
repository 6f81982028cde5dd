"""The kinds of host that could be added, each known by one host that new ones are copies of."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from shardsched.model import limits
from shardsched.model.inventory import Host, Inventory
from shardsched.model.request import Request

_ROOM_FOR_A_NUMBER = 16


class Kind(NamedTuple):
    """New hosts join the `aggregates`, and with them a shard and a zone."""

    model: Host
    aggregates: tuple[str, ...]

    def copies(self, taken: Collection[str]) -> Iterator[Host]:
        stem = self.model.name[: limits.NAME_LENGTH - _ROOM_FOR_A_NUMBER]
        names = (f"{stem}-new-{number}" for number in itertools.count(1))
        for name in (name for name in names if name not in taken):
            labels = {key: name if value == self.model.name else value for key, value in self.model.labels.items()}
            yield replace(self.model, name=name, labels=labels, enabled=None)


def kinds_listed(hosts: Sequence[Host], fleet: Inventory) -> list[Kind]:
    """Each host is a kind. `fleet` has their aggregates."""
    joined = _memberships(fleet)
    return [Kind(host, tuple(joined.get(host.name, ()))) for host in hosts]


def kinds_in(fleet: Inventory, requests: Sequence[Request], left_out: Collection[str]) -> list[Kind]:
    """Of the enabled hosts. A label tells two apart only if a request or a daemon set may speak of it."""
    spoken = b"".join({request.shape for request in requests}) + msgspec.json.encode(fleet.daemon_sets)
    keys = {key for host in fleet.hosts for key in host.labels}
    telling = {key for key in keys if msgspec.json.encode(key)[1:-1] in spoken}
    usable = [host for host in fleet.hosts if host.enabled and host.name not in left_out]
    kinds: dict[bytes, Kind] = {}
    for host, aggregates in kinds_listed(usable, fleet):
        model = replace(host, conditions=(), images=None)
        labels = {key: value for key, value in host.labels.items() if key in telling and value != host.name}
        likeness = replace(model, name="", labels=labels, attributes={}), aggregates
        kinds.setdefault(msgspec.json.encode(likeness, order="deterministic"), Kind(model, aggregates))
    return list(kinds.values())


def _memberships(fleet: Inventory) -> Mapping[str, list[str]]:
    joined: dict[str, list[str]] = {}
    for aggregate in sorted(fleet.aggregates, key=lambda aggregate: aggregate.name):
        for host in aggregate.hosts:
            joined.setdefault(host, []).append(aggregate.name)
    return joined
