"""Images: their names, what they weigh on each architecture, and which of them a host has."""

import functools
from collections.abc import Mapping
from typing import Final

import msgspec

from shardsched.model.plugins import Option
from shardsched.model.request import InputStruct, Request

_REGISTRY: Final = "docker.io"
_ARCHITECTURES: Final = {
    **dict.fromkeys(("x86_64", "x86-64", "x64"), "amd64"),
    **dict.fromkeys(("aarch64", "armv8"), "arm64"),
    **dict.fromkeys(("armhf", "armv7", "armv7l", "arm32"), "arm"),
    **dict.fromkeys(("armel", "armv6", "armv6l"), "arm/v6"),
    **dict.fromkeys(("i386", "i686", "x86"), "386"),
    "ppc64el": "ppc64le",
}

# A host's class is an aggregate whose metadata has these names. They are options too, for the hosts that are in none.
BASE_SECONDS: Final = Option("startup_base_seconds", float, 2.0, "Seconds to start when the host has the images.", 0)
UNPACK_RATE: Final = Option(
    "startup_unpack_mb_per_second", float, 50.0, "Megabytes of pulled image that a host unpacks in a second.", 0.001
)
BANDWIDTH: Final = Option(
    "startup_bandwidth_mbps", float, 1000.0, "The bandwidth to the registry of a host that states none.", 0.001
)
BASE_SPREAD: Final = Option(
    "startup_base_spread", float, 0.0, "In a simulation, the standard deviation of the logarithm of the base time.", 0
)
PULL_SPREAD: Final = Option("startup_pull_spread", float, 0.0, "The same, of the time to pull and unpack.", 0)
STARTUP_OPTIONS: Final = (BASE_SECONDS, UNPACK_RATE, BANDWIDTH, BASE_SPREAD, PULL_SPREAD)


class Layer(InputStruct, frozen=True):
    digest: str
    size: int


class KnownImage(InputStruct, frozen=True):
    """`size` is the bytes to pull, and `layers` some or all of them, by architecture. With neither it is unknown."""

    name: str
    size: dict[str, int] = {}
    layers: dict[str, tuple[Layer, ...]] = {}

    @property
    def builds(self) -> dict[str, dict[str, int]]:
        """For each architecture, the bytes of each layer. What no listed layer covers is a layer of the image's own."""
        builds = {}
        for architecture in {*self.size, *self.layers}:
            layers = {layer.digest: layer.size for layer in self.layers.get(architecture, ())}
            rest = self.size.get(architecture, 0) - sum(layers.values())
            builds[architecture] = layers | {f"\0{self.name}": rest} if rest > 0 or not layers else layers
        return builds


class StartupEstimate(msgspec.Struct, frozen=True, omit_defaults=True):
    """How an instance is expected to start. `needed` are the images that its host must pull for its sake.

    `awaited` are those and the ones that were already on their way, each with the time when it should be there.
    """

    needed: tuple[str, ...]
    seconds: float
    awaited: dict[str, float] = {}


NodeImages = Mapping[str, float]
"""A node's images, each with the time from which it should be there. That is 0 for one that was reported."""


@functools.lru_cache(maxsize=4096)
def image_name(written: str) -> str:
    """The name in full, as Docker reads it: `web` is `docker.io/library/web:latest`. A digest makes the tag moot."""
    name, at, digest = written.partition("@")
    registry, slash, path = name.partition("/")
    if not slash or not ("." in registry or ":" in registry or registry == "localhost" or registry != registry.lower()):
        registry, path = _REGISTRY, name
    if registry == f"index.{_REGISTRY}":
        registry = _REGISTRY
    if registry == _REGISTRY and "/" not in path:
        path = f"library/{path}"
    repository, _, tag = path.partition(":")
    return f"{registry}/{repository}@{digest}" if at else f"{registry}/{repository}:{tag or 'latest'}"


def architecture_name(written: str) -> str:
    """Docker's word for what a kernel or a platform string calls an architecture. Only old ARM keeps its variant."""
    name, _, variant = written.strip().lower().removeprefix("linux/").partition("/")
    name = _ARCHITECTURES.get(name, name)
    return f"arm/{variant}" if name == "arm" and variant in ("v5", "v6") else name


def images_of(request: Request) -> tuple[str, ...]:
    """Every image that a request names, in full."""
    if not request.images:
        return (image_name(request.image.name),) if request.image.name else ()
    return tuple(dict.fromkeys(image_name(name) for name in (request.image.name, *request.images) if name))
