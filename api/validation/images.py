"""Validates the images in an inventory, and expands image names and architectures to their full form."""

import math
from collections.abc import Mapping
from typing import TypeVar

from msgspec.structs import replace

from shardsched.model import limits
from shardsched.model.errors import InvalidInput, Path, quoted
from shardsched.model.hosts.images import STARTUP_OPTIONS, KnownImage, architecture_name, image_name
from shardsched.model.hosts.inventory import Aggregate, Host, Inventory
from shardsched.model.text.names import check_count, check_name

T = TypeVar("T")


def validate_and_normalize_images(inventory: Inventory) -> Inventory:
    for index, aggregate in enumerate(inventory.aggregates):
        _check_startup_metadata(aggregate, ("aggregates", index, "metadata"))
    images: dict[str, KnownImage] = {}
    for index, raw in enumerate(inventory.images):
        image = _normalize_image(raw, ("images", index))
        if images.setdefault(image.name, image) is not image:
            raise InvalidInput(f"{quoted(image.name)} is listed twice", ("images", index))
    hosts = tuple(_normalize_host(host, ("hosts", index)) for index, host in enumerate(inventory.hosts))
    return replace(inventory, hosts=hosts, images=tuple(images.values()))


def _normalize_host(host: Host, path: Path) -> Host:
    if host.bandwidth_mbps is not None and not 0.001 <= host.bandwidth_mbps <= limits.AMOUNT:
        cause = f"expected 0.001 to {limits.AMOUNT:,} Mbit/s, got {host.bandwidth_mbps}"
        raise InvalidInput(cause, (*path, "bandwidth_mbps"))
    if host.architecture is not None:
        host = replace(host, architecture=_normalize_architecture(host.architecture, (*path, "architecture")))
    if host.images:
        for index, name in enumerate(host.images):
            check_name(name, (*path, "images", index))
        host = replace(host, images=tuple(sorted(set(map(image_name, host.images)))))
    return host


def _normalize_image(image: KnownImage, path: Path) -> KnownImage:
    check_name(image.name, (*path, "name"))
    name = image_name(image.name)
    check_count(len(name), limits.NAME_LENGTH, "characters in a full image name", (*path, "name"))
    for architecture, size in image.size.items():
        _check_size(size, (*path, "size", architecture))
    sizes = _normalize_architecture_keys(image.size, (*path, "size"))
    for architecture, layers in image.layers.items():
        for index, layer in enumerate(layers):
            check_name(layer.digest, (*path, "layers", architecture, index, "digest"))
            _check_size(layer.size, (*path, "layers", architecture, index, "size"))
        # A layer that is listed twice is stored once, so it counts once.
        total = sum({layer.digest: layer.size for layer in layers}.values())
        if total > (size := sizes.get(architecture_name(architecture), total)):
            cause = f"the layers total {total:,} bytes, which is more than the image's size of {size:,}"
            raise InvalidInput(cause, (*path, "layers", architecture))
    return KnownImage(name, sizes, _normalize_architecture_keys(image.layers, (*path, "layers")))


def _check_size(size: int, path: Path) -> None:
    if not 0 <= size <= limits.AMOUNT:
        raise InvalidInput(f"expected a number of bytes from 0 to {limits.AMOUNT:,}, got {quoted(size)}", path)


def _normalize_architecture_keys(raw: Mapping[str, T], path: Path) -> dict[str, T]:
    normalized: dict[str, T] = {}
    for key, value in raw.items():
        if (name := _normalize_architecture(key, (*path, key))) in normalized:
            raise InvalidInput(f"the architecture {name} is listed twice", (*path, key))
        normalized[name] = value
    return normalized


def _normalize_architecture(raw: str, path: Path) -> str:
    check_name(raw, path)
    check_name(name := architecture_name(raw), path)
    return name


def _check_startup_metadata(aggregate: Aggregate, path: Path) -> None:
    """Validate the metadata that tunes the estimate of an instance's start-up time on the aggregate's hosts."""
    for option in STARTUP_OPTIONS:
        if (text := aggregate.metadata.get(option.name)) is not None:
            try:
                is_valid = (option.minimum or 0) <= float(text) < math.inf
            except ValueError:
                is_valid = False
            if not is_valid:
                cause = f"expected a number of at least {option.minimum}, got {quoted(text)}"
                raise InvalidInput(cause, (*path, option.name))
