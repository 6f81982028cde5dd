"""Which images each node has or is getting, as columns."""

import math
from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

import numpy as np

from shardsched.engine.table.columns import LruCache, Mask, Vector
from shardsched.model.fleet import Node, ShardDelta
from shardsched.model.images import KnownImage, NodeImages, StartupEstimate, images_of
from shardsched.model.request import Request

# The start of the name of a mirrored node's gauge which says that its host's instances use an image, by that one's id.
IN_USE: Final = "image in use:"
_KEPT = 256


class Part(NamedTuple):
    """The layers that exactly these images have in common, and their bytes for each node."""

    images: frozenset[str]
    size: Vector


class Bundle(NamedTuple):
    """Some known images: each one's bytes for each node, their layers with none twice, and where they all can run."""

    sizes: Mapping[str, Vector]
    parts: tuple[Part, ...]
    runs: Mask


class ImageTable:
    """The engine has no clock, so whoever refreshes the table sets `now`."""

    def __init__(self) -> None:
        self.now = 0.0
        self._builds: dict[str, dict[str, dict[str, int]]] = {}
        self._users: dict[tuple[str, str], frozenset[str]] = {}
        self._held: dict[int, NodeImages] = {}
        self._holders: dict[str, dict[int, float]] = {}
        self._nodes: Sequence[Node] = ()
        self._row_of: Mapping[int, int] = {}
        self._bundles: LruCache[Bundle] = LruCache(_KEPT)
        self._due: LruCache[tuple[frozenset[str], Vector]] = LruCache(_KEPT)
        self._busy_until: Vector | None = None
        self._architectures: tuple[list[str], np.typing.NDArray[np.intp]] | None = None

    def known(self, request: Request) -> tuple[str, ...]:
        """The request's images whose size is known, by their full names."""
        if not self._builds or request.terms:
            return ()
        return tuple(name for name in images_of(request) if name in self._builds)

    def architectures_of(self, name: str) -> list[str]:
        return sorted(self._builds[name])

    def layers(self, name: str, node: Node) -> Mapping[str, int]:
        """The bytes of each layer that the node would have of a known image."""
        return self._build(name, node.architecture)[1]

    def on(self, node: Node) -> NodeImages:
        return self._held.get(node.id, {})

    def bundle(self, names: tuple[str, ...]) -> Bundle:
        return self._bundles.get(names, lambda: self._bundle(names))

    def due(self, names: frozenset[str]) -> Vector:
        """When each node has the first of the images: infinity if none is even on its way."""

        def build() -> tuple[frozenset[str], Vector]:
            column = np.full(len(self._nodes), math.inf)
            for name in names:
                if holders := self._holders.get(name):
                    rows = [self._row_of[node_id] for node_id in holders]
                    column[rows] = np.minimum(column[rows], list(holders.values()))
            return names, column

        return self._due.get(names, build)[1]

    def busy_until(self) -> Vector:
        """When each node should be done with the pulls that it has begun."""
        if self._busy_until is None:
            self._busy_until = np.zeros(len(self._nodes))
            for node_id, held in self._held.items():
                self._busy_until[self._row_of[node_id]] = max(held.values(), default=0)
        return self._busy_until

    def begin(self, node: Node, start: StartupEstimate) -> None:
        if start.needed:
            self._hold(node.id, {**start.awaited, **self.on(node)})

    def undo(self, node: Node, start: StartupEstimate) -> None:
        if start.needed:
            self._hold(node.id, {name: due for name, due in self.on(node).items() if name not in start.needed})

    def apply(self, delta: ShardDelta, nodes: Sequence[Node], row_of: Mapping[int, int]) -> None:
        """`nodes` and `row_of` are the host table's, with the delta applied."""
        if delta.nodes or delta.removed or delta.images is not None:
            self._nodes, self._row_of = nodes, row_of
            self._bundles.clear()
            self._due.clear()
            self._busy_until = self._architectures = None
        if delta.images is not None:
            self._index(delta.images)
        for node_id in self._held.keys() & delta.removed if delta.removed else ():
            self._hold(node_id, {})
        for node_id, held in delta.held.items():
            if node_id in row_of:
                self._hold(node_id, held)

    def _index(self, images: Sequence[KnownImage]) -> None:
        self._builds = {image.name: builds for image in images if (builds := image.builds)}
        users: dict[tuple[str, str], set[str]] = {}
        for name, builds in self._builds.items():
            for architecture, layers in builds.items():
                for digest in layers:
                    users.setdefault((architecture, digest), set()).add(name)
        self._users = {key: frozenset(names) for key, names in users.items()}

    def _hold(self, node_id: int, held: NodeImages) -> None:
        before = self._held.pop(node_id, {})
        if held:
            self._held[node_id] = held
        if not (changed := {name for name, _ in before.items() ^ held.items()}):
            return
        for name in changed:
            if name in held:
                self._holders.setdefault(name, {})[node_id] = held[name]
            else:
                del self._holders[name][node_id]
        for names, column in self._due.values():
            if not names.isdisjoint(changed):
                column[self._row_of[node_id]] = min((held[name] for name in names & held.keys()), default=math.inf)
        if self._busy_until is not None:
            self._busy_until[self._row_of[node_id]] = max(held.values(), default=0)

    def _build(self, name: str, architecture: str) -> tuple[str, Mapping[str, int]]:
        """A node that states no architecture is taken to pull the largest build."""
        builds = self._builds[name]
        if architecture not in builds:
            architecture = max(sorted(builds), key=lambda each: sum(builds[each].values()))
        return architecture, builds[architecture]

    def _bundle(self, names: tuple[str, ...]) -> Bundle:
        if self._architectures is None:
            found, codes = np.unique([node.architecture for node in self._nodes], return_inverse=True)
            self._architectures = found.tolist(), codes
        architectures, codes = self._architectures
        sizes = {name: np.zeros(len(architectures)) for name in names}
        parts: dict[frozenset[str], Vector] = {}
        for code, architecture in enumerate(architectures):
            distinct: dict[tuple[str, str], int] = {}
            for name in names:
                built_for, layers = self._build(name, architecture)
                sizes[name][code] = sum(layers.values())
                distinct |= {(built_for, digest): size for digest, size in layers.items()}
            for layer, size in distinct.items():
                parts.setdefault(self._users[layer], np.zeros(len(architectures)))[code] += size
        runs = np.array([not each or all(each in self._builds[name] for name in names) for each in architectures], bool)
        return Bundle(
            {name: size[codes] for name, size in sizes.items()},
            tuple(Part(users, size[codes]) for users, size in parts.items()),
            runs[codes],
        )
