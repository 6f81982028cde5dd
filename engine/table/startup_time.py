"""How long an instance takes to start: the wait for pulls under way, its own pull, unpacking, and a base time."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shardsched.engine.table.columns import Mask, Vector
from shardsched.engine.table.host_table import HostTable
from shardsched.engine.table.images import IN_USE
from shardsched.model.fleet import Metadata, Node
from shardsched.model.images import BANDWIDTH, BASE_SECONDS, UNPACK_RATE, StartupEstimate
from shardsched.model.plugins import Option
from shardsched.model.request import Request

BYTES_PER_MEGABIT = 125_000
BYTES_PER_MEGABYTE = 1_000_000


def parameter(metadata: Metadata, option: Option, settings: Mapping[str, Any]) -> float:
    """The smallest sound value that a host's aggregates give one of the STARTUP_OPTIONS, or else the configured one."""
    try:
        stated = [float(text) for text in metadata.get(option.name, ())]
    except ValueError:
        stated = []
    default = option.default if settings.get(option.name) is None else settings[option.name]
    return min((value for value in stated if (option.minimum or 0) <= value < np.inf), default=float(default))


def has_image_of_known_size(hosts: HostTable, request: Request) -> bool:
    return bool(request.terms.image_bytes if request.terms else hosts.images.known(request))


class StartupEstimator:
    """Pulls on one host are taken to follow one another, which ends the last when sharing the link would."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        self._facts_version = -1
        self._base: Vector = np.zeros(0)
        self._seconds_a_byte: Vector = np.zeros(0)

    def seconds(self, hosts: HostTable, request: Request) -> Vector:
        """For each node. The request must have an image of known size."""
        self._refresh(hosts)
        if terms := request.terms:
            is_missing: Mask = hosts.gauge(f"{IN_USE}{terms.image_id}") == 0
            return self._base + is_missing * self._seconds_a_byte * terms.image_bytes
        return self._base + self._until_unpacked(hosts, hosts.images.known(request), slice(None))

    def start(self, hosts: HostTable, names: tuple[str, ...], row: int) -> StartupEstimate:
        """Of an instance with these known images, on one node."""
        self._refresh(hosts)
        images = hosts.images
        held = images.on(hosts.nodes[row])
        if all(held.get(name, np.inf) <= images.now for name in names):
            return StartupEstimate((), round(self._base.item(row), 3))
        wait = self._until_unpacked(hosts, names, slice(row, row + 1)).item()
        needed = tuple(name for name in names if name not in held)
        awaited = {name: held.get(name, images.now + wait) for name in names}
        return StartupEstimate(needed, round(self._base.item(row) + wait, 3), awaited)

    def _until_unpacked(self, hosts: HostTable, names: tuple[str, ...], rows: slice) -> Vector:
        images = hosts.images
        busy_until = images.busy_until()[rows]
        missing, ready = np.zeros(len(busy_until)), np.full(len(busy_until), images.now)
        for part in images.bundle(names).parts:
            due, size = images.due(part.images)[rows], part.size[rows]
            is_missing = due == np.inf
            missing += size * is_missing
            np.maximum(ready, np.where(is_missing, busy_until, due), out=ready, where=size > 0)
        seconds: Vector = ready - images.now + missing * self._seconds_a_byte[rows]
        return seconds

    def _refresh(self, hosts: HostTable) -> None:
        if self._facts_version != hosts.facts_version:
            self._facts_version = hosts.facts_version
            self._base, unpacking, usual = (self._column(hosts, it) for it in (BASE_SECONDS, UNPACK_RATE, BANDWIDTH))
            own = hosts.column(_bandwidth, _bandwidth)
            link = np.where(own > 0, own, usual)
            self._seconds_a_byte = 1 / (link * BYTES_PER_MEGABIT) + 1 / (unpacking * BYTES_PER_MEGABYTE)

    def _column(self, hosts: HostTable, option: Option) -> Vector:
        key = (parameter, option.name, self._settings.get(option.name))
        return hosts.by_metadata(key, lambda metadata: parameter(metadata, option, self._settings))


def _bandwidth(node: Node) -> float:
    return node.bandwidth_mbps
