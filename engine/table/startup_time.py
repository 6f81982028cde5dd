"""Estimates an instance's start-up time on each node.

The estimate is the sum of a base time, the wait for the node's earlier image pulls, and the time to pull and unpack the
instance's own images.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shardsched.engine.columns import Mask, Vector
from shardsched.engine.table.host_table import HostTable
from shardsched.engine.table.images import IN_USE
from shardsched.model.hosts.fleet import Metadata
from shardsched.model.hosts.images import BANDWIDTH, BASE_SECONDS, UNPACK_RATE, StartupEstimate, images_of
from shardsched.model.plugins import Option
from shardsched.model.requests.request import Request

BYTES_PER_MEGABIT = 125_000
BYTES_PER_MEGABYTE = 1_000_000


def startup_parameter(metadata: Metadata, option: Option, settings: Mapping[str, Any]) -> float:
    """Return a start-up option's smallest valid value in a host's aggregate metadata, or else its configured value."""
    try:
        values = [float(text) for text in metadata.get(option.name, ())]
    except ValueError:
        values = []
    default = option.default if settings.get(option.name) is None else settings[option.name]
    return min((value for value in values if (option.minimum or 0) <= value < np.inf), default=float(default))


def has_image_of_known_size(hosts: HostTable, request: Request) -> bool:
    image = request.overrides.image
    return bool(image.size if image else hosts.images.known_names(request))


def find_images(hosts: HostTable, request: Request) -> tuple[list[tuple[Mask, Vector | int]], int]:
    """Return the request's images of known size, and its total number of images, including those of unknown size.

    Each image is a pair: the nodes that have it or are pulling it, and its size (one number, or one for each node).
    """
    # A request from Nova has one Glance image. A node counts as having it if one of the node's instances uses it.
    if image := request.overrides.image:
        return [(hosts.gauge(f"{IN_USE}{image.id}") > 0, image.size)], 1
    sizes = hosts.images.image_set(hosts.images.known_names(request)).sizes
    masks_and_sizes = ((hosts.images.arrival_times(frozenset([name])) < np.inf, size) for name, size in sizes.items())
    return list(masks_and_sizes), len(images_of(request))


class StartupEstimator:
    """Estimates start-up times as if each node pulled one image at a time.

    The estimate also suits parallel pulls. They share the node's bandwidth, so together they take the same time.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        self._attributes_version = -1
        self._base_seconds: Vector = np.zeros(0)
        self._seconds_per_byte: Vector = np.zeros(0)

    def seconds(self, hosts: HostTable, request: Request) -> Vector:
        """Return the start-up time on each node. The request must have an image of known size."""
        self._refresh(hosts)
        if image := request.overrides.image:
            is_missing: Mask = hosts.gauge(f"{IN_USE}{image.id}") == 0
            return self._base_seconds + is_missing * self._seconds_per_byte * image.size
        return self._base_seconds + self._seconds_until_unpacked(hosts, hosts.images.known_names(request), slice(None))

    def estimate(self, hosts: HostTable, names: tuple[str, ...], row: int) -> StartupEstimate:
        """Estimate the start-up of an instance on one node. `names` are the instance's images of known size."""
        self._refresh(hosts)
        images = hosts.images
        present = images.on_node(hosts.nodes[row])
        if all(present.get(name, np.inf) <= images.now for name in names):
            return StartupEstimate((), round(self._base_seconds.item(row), 3))
        wait = self._seconds_until_unpacked(hosts, names, slice(row, row + 1)).item()
        needed = tuple(name for name in names if name not in present)
        arrival_times = {name: present.get(name, images.now + wait) for name in names}
        return StartupEstimate(needed, round(self._base_seconds.item(row) + wait, 3), arrival_times)

    def _seconds_until_unpacked(self, hosts: HostTable, names: tuple[str, ...], rows: slice) -> Vector:
        """Return the seconds from now until each of these nodes has the images.

        If a node is already pulling one of the images' layers, it waits for that pull. Any other missing layer is
        pulled and unpacked after all of the node's current pulls end.
        """
        images = hosts.images
        busy_until = images.pulls_end_at()[rows]
        missing_bytes, ready_at = np.zeros(len(busy_until)), np.full(len(busy_until), images.now)
        for layers in images.image_set(names).shared_layers:
            arrival, size = images.arrival_times(layers.images)[rows], layers.size[rows]
            is_missing = arrival == np.inf
            missing_bytes += size * is_missing
            np.maximum(ready_at, np.where(is_missing, busy_until, arrival), out=ready_at, where=size > 0)
        seconds: Vector = ready_at - images.now + missing_bytes * self._seconds_per_byte[rows]
        return seconds

    def _refresh(self, hosts: HostTable) -> None:
        if self._attributes_version != hosts.attributes_version:
            self._attributes_version = hosts.attributes_version
            self._base_seconds = self._column(hosts, BASE_SECONDS)
            unpack_rate = self._column(hosts, UNPACK_RATE)
            reported = hosts.column((StartupEstimator, "bandwidth"), lambda node: node.bandwidth_mbps)
            bandwidth = np.where(reported > 0, reported, self._column(hosts, BANDWIDTH))
            self._seconds_per_byte = 1 / (bandwidth * BYTES_PER_MEGABIT) + 1 / (unpack_rate * BYTES_PER_MEGABYTE)

    def _column(self, hosts: HostTable, option: Option) -> Vector:
        cache_key = (startup_parameter, option.name, self._settings.get(option.name))
        return hosts.by_metadata(cache_key, lambda metadata: startup_parameter(metadata, option, self._settings))
