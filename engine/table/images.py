"""Tracks which images each node has or is pulling, as NumPy columns with one value for each node.

A "build" is an image's layers for one architecture. An image is "known" if the inventory gives its size.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

import numpy as np

from shardsched.engine.columns import Mask, Vector
from shardsched.engine.lru_cache import LruCache
from shardsched.model.hosts.fleet import Node, ShardDelta
from shardsched.model.hosts.images import KnownImage, NodeImages, StartupEstimate, images_of
from shardsched.model.requests.request import Request

# If an instance on a Nova node uses an image, the node has a gauge (a named number in its usage) for that image. The
# gauge's name is this prefix followed by the image's id.
IN_USE: Final = "image in use:"
_CACHE_SIZE = 256


class SharedLayers(NamedTuple):
    images: frozenset[str]  # The layers belong to each of these images, and to no other image.
    size: Vector  # The total size of the layers on each node.


class ImageSet(NamedTuple):
    sizes: Mapping[str, Vector]  # Each image's size on each node.
    shared_layers: tuple[SharedLayers, ...]
    runnable: Mask  # The nodes that can run every image in the set.


class ImageTable:
    """The images of a shard's nodes. The engine has no clock, so the worker sets `now` when it refreshes the table."""

    def __init__(self) -> None:
        self.now = 0.0
        self._builds: dict[str, dict[str, dict[str, int]]] = {}  # Layer sizes, by image, architecture and digest.
        self._images_by_layer: dict[tuple[str, str], frozenset[str]] = {}  # By architecture and digest.
        self._images_by_node: dict[int, NodeImages] = {}
        self._nodes_by_image: dict[str, dict[int, float]] = {}  # Arrival times, by image and node id.
        self._nodes: Sequence[Node] = ()
        self._row_of: Mapping[int, int] = {}
        self._image_sets: LruCache[ImageSet] = LruCache(_CACHE_SIZE)
        self._arrivals: LruCache[tuple[frozenset[str], Vector]] = LruCache(_CACHE_SIZE)
        self._pulls_end_at: Vector | None = None
        # The distinct architectures, and each node's index in that list.
        self._architectures: tuple[list[str], np.typing.NDArray[np.intp]] | None = None

    def known_names(self, request: Request) -> tuple[str, ...]:
        """Return the full names of the request's images whose size is known."""
        if not self._builds or request.overrides.image:
            return ()
        return tuple(name for name in images_of(request) if name in self._builds)

    def architectures_of(self, name: str) -> list[str]:
        return sorted(self._builds[name])

    def layers(self, name: str, node: Node) -> Mapping[str, int]:
        """Return the size of each layer of a known image, for the node's architecture."""
        return self._build_for(name, node.architecture)[1]

    def on_node(self, node: Node) -> NodeImages:
        return self._images_by_node.get(node.id, {})

    def image_set(self, names: tuple[str, ...]) -> ImageSet:
        return self._image_sets.get(names, lambda: self._make_image_set(names))

    def arrival_times(self, names: frozenset[str]) -> Vector:
        """Return the earliest time at which each node has any of these images, or infinity if none is expected."""

        def make_column() -> tuple[frozenset[str], Vector]:
            column = np.full(len(self._nodes), math.inf)
            for name in names:
                if arrivals := self._nodes_by_image.get(name):
                    rows = [self._row_of[node_id] for node_id in arrivals]
                    column[rows] = np.minimum(column[rows], list(arrivals.values()))
            return names, column

        return self._arrivals.get(names, make_column)[1]

    def pulls_end_at(self) -> Vector:
        """Return when each node is expected to finish the pulls that it has started."""
        if self._pulls_end_at is None:
            self._pulls_end_at = np.zeros(len(self._nodes))
            for node_id, images in self._images_by_node.items():
                self._pulls_end_at[self._row_of[node_id]] = max(images.values(), default=0)
        return self._pulls_end_at

    def start_pulls(self, node: Node, startup: StartupEstimate) -> None:
        if startup.needed:
            self._set_images(node.id, {**startup.arrival_times, **self.on_node(node)})

    def cancel_pulls(self, node: Node, startup: StartupEstimate) -> None:
        if startup.needed:
            kept = {name: arrival for name, arrival in self.on_node(node).items() if name not in startup.needed}
            self._set_images(node.id, kept)

    def apply(self, delta: ShardDelta, nodes: Sequence[Node], row_of: Mapping[int, int]) -> None:
        """Apply a delta. `nodes` and `row_of` belong to the host table, which has already applied the delta."""
        if delta.nodes or delta.removed or delta.images is not None:
            self._nodes, self._row_of = nodes, row_of
            self._image_sets.clear()
            self._arrivals.clear()
            self._pulls_end_at = self._architectures = None
        if delta.images is not None:
            self._index(delta.images)
        if delta.removed:
            for node_id in self._images_by_node.keys() & delta.removed:
                self._set_images(node_id, {})
        for node_id, images in delta.node_images.items():
            if node_id in row_of:
                self._set_images(node_id, images)

    def _index(self, images: Sequence[KnownImage]) -> None:
        self._builds = {image.name: builds for image in images if (builds := image.layers_by_architecture)}
        image_names: dict[tuple[str, str], set[str]] = {}
        for name, builds in self._builds.items():
            for architecture, layers in builds.items():
                for digest in layers:
                    image_names.setdefault((architecture, digest), set()).add(name)
        self._images_by_layer = {key: frozenset(names) for key, names in image_names.items()}

    def _set_images(self, node_id: int, images: NodeImages) -> None:
        before = self._images_by_node.pop(node_id, {})
        if images:
            self._images_by_node[node_id] = images
        # An image has changed if it was added or removed, or if its arrival time differs.
        if not (changed := {name for name, _ in before.items() ^ images.items()}):
            return
        for name in changed:
            if name in images:
                self._nodes_by_image.setdefault(name, {})[node_id] = images[name]
            else:
                del self._nodes_by_image[name][node_id]
        for names, column in self._arrivals.values():
            if not names.isdisjoint(changed):
                column[self._row_of[node_id]] = min((images[name] for name in names & images.keys()), default=math.inf)
        if self._pulls_end_at is not None:
            self._pulls_end_at[self._row_of[node_id]] = max(images.values(), default=0)

    def _build_for(self, name: str, architecture: str) -> tuple[str, Mapping[str, int]]:
        """Return the image's build for an architecture, or its largest build if it has none for that architecture."""
        builds = self._builds[name]
        if architecture not in builds:
            architecture = max(sorted(builds), key=lambda arch: sum(builds[arch].values()))
        return architecture, builds[architecture]

    def _make_image_set(self, names: tuple[str, ...]) -> ImageSet:
        if self._architectures is None:
            unique_names, codes = np.unique([node.architecture for node in self._nodes], return_inverse=True)
            self._architectures = unique_names.tolist(), codes
        architectures, codes = self._architectures
        sizes = {name: np.zeros(len(architectures)) for name in names}
        shared_layers: dict[frozenset[str], Vector] = {}
        for code, architecture in enumerate(architectures):
            size_by_layer: dict[tuple[str, str], int] = {}
            for name in names:
                built_for, layers = self._build_for(name, architecture)
                sizes[name][code] = sum(layers.values())
                size_by_layer |= {(built_for, digest): size for digest, size in layers.items()}
            for layer, size in size_by_layer.items():
                shared_layers.setdefault(self._images_by_layer[layer], np.zeros(len(architectures)))[code] += size
        runnable = [not arch or all(arch in self._builds[name] for name in names) for arch in architectures]
        return ImageSet(
            {name: size[codes] for name, size in sizes.items()},
            tuple(SharedLayers(image_names, size[codes]) for image_names, size in shared_layers.items()),
            np.array(runnable, bool)[codes],
        )
