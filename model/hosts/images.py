"""Container images: their full names, their sizes on each architecture, and the options of the start-up time model."""

import functools
from collections.abc import Mapping
from typing import Final

import msgspec

from shardsched.model.input_struct import InputStruct
from shardsched.model.plugins import Option
from shardsched.model.requests.request import Request

_REGISTRY: Final = "docker.io"
_ARCHITECTURES: Final = {
    **dict.fromkeys(("x86_64", "x86-64", "x64"), "amd64"),
    **dict.fromkeys(("aarch64", "armv8"), "arm64"),
    **dict.fromkeys(("armhf", "armv7", "armv7l", "arm32"), "arm"),
    **dict.fromkeys(("armel", "armv6", "armv6l"), "arm/v6"),
    **dict.fromkeys(("i386", "i686", "x86"), "386"),
    "ppc64el": "ppc64le",
}

# Aggregate metadata can override each of these options for the aggregate's hosts.
BASE_SECONDS: Final = Option(
    "startup_base_seconds", float, 2.0, "Seconds that an instance takes to start if its host has the images.", 0
)
UNPACK_RATE: Final = Option(
    "startup_unpack_mb_per_second", float, 50.0, "Megabytes of pulled image that a host unpacks per second.", 0.001
)
BANDWIDTH: Final = Option(
    "startup_bandwidth_mbps", float, 1000.0, "The registry bandwidth to assume if a host reports none.", 0.001
)
BASE_SPREAD: Final = Option(
    "startup_base_spread", float, 0.0, "In a simulation, the standard deviation of the logarithm of the base time.", 0
)
PULL_SPREAD: Final = Option(
    "startup_pull_spread", float, 0.0, "Like startup_base_spread, for the time to pull and unpack.", 0
)
STARTUP_OPTIONS: Final = (BASE_SECONDS, UNPACK_RATE, BANDWIDTH, BASE_SPREAD, PULL_SPREAD)


class Layer(InputStruct, frozen=True):
    digest: str
    size: int


class KnownImage(InputStruct, frozen=True):
    """An image's `size` in bytes and some or all of its `layers`, by architecture.

    An image with no `size` and no `layers` is treated as if it were not listed.
    """

    name: str
    size: dict[str, int] = {}
    layers: dict[str, tuple[Layer, ...]] = {}

    @property
    def layers_by_architecture(self) -> dict[str, dict[str, int]]:
        """The size of each layer, by architecture.

        If `size` exceeds the total of the listed layers, the remaining bytes become one extra layer.
        """
        by_architecture = {}
        for architecture in {*self.size, *self.layers}:
            layers = {layer.digest: layer.size for layer in self.layers.get(architecture, ())}
            unlisted_bytes = self.size.get(architecture, 0) - sum(layers.values())
            if unlisted_bytes > 0 or not layers:
                # No real digest starts with a NUL character, so no other image has this layer.
                layers[f"\0{self.name}"] = unlisted_bytes
            by_architecture[architecture] = layers
        return by_architecture


class StartupEstimate(msgspec.Struct, frozen=True, omit_defaults=True):
    """The expected start-up of an instance."""

    needed: tuple[str, ...]  # The images that the host must pull for the instance.
    seconds: float
    # The expected arrival time of each of the instance's images. Empty if the host already has them all.
    arrival_times: dict[str, float] = msgspec.field(default={}, name="awaited")


NodeImages = Mapping[str, float]
"""A node's images, each with its expected time of arrival. The time is 0 for an image that the node reported."""


@functools.lru_cache(maxsize=4096)
def image_name(text: str) -> str:
    """Expand a name as Docker does, so that `web` becomes `docker.io/library/web:latest`. A digest replaces the tag."""
    name, at, digest = text.partition("@")
    registry, slash, path = name.partition("/")
    is_host_name = "." in registry or ":" in registry or registry == "localhost" or registry != registry.lower()
    if not (slash and is_host_name):
        registry, path = _REGISTRY, name
    if registry == f"index.{_REGISTRY}":
        registry = _REGISTRY
    if registry == _REGISTRY and "/" not in path:
        path = f"library/{path}"
    repository, _, tag = path.partition(":")
    return f"{registry}/{repository}@{digest}" if at else f"{registry}/{repository}:{tag or 'latest'}"


def architecture_name(text: str) -> str:
    """Convert an architecture name such as `x86_64` to Docker's. A variant is dropped, except in arm/v5 and arm/v6."""
    name, _, variant = text.strip().lower().removeprefix("linux/").partition("/")
    name = _ARCHITECTURES.get(name, name)
    return f"arm/{variant}" if name == "arm" and variant in ("v5", "v6") else name


def images_of(request: Request) -> tuple[str, ...]:
    """Return the full names of the request's `image` and `images`, without duplicates."""
    if not request.images:
        return (image_name(request.image.name),) if request.image.name else ()
    return tuple(dict.fromkeys(image_name(name) for name in (request.image.name, *request.images) if name))
