"""The key under which the engine caches the filters and weighers that it has prepared for a request.

A request's "shape" is its JSON without its id and instance names.
"""

import hashlib
from typing import TypeVar

from msgspec.structs import replace

from shardsched.engine.framework.profile import Framework
from shardsched.model.requests.request import Affinity, Request, Spread, cached_per_shape

_Rule = TypeVar("_Rule", Affinity, Spread)

_MAX_KEY_BYTES = 4096


def shape_key(request: Request, framework: Framework) -> bytes:
    """Return the shape, or a digest of a large one, so that thousands of cached shapes take little memory."""
    # A plugin from another package may read the labels, group name or selectors while it is being prepared.
    has_external_plugins = framework.has_external_filters or framework.has_external_weighers
    return _shorten(request.shape) if has_external_plugins else _key_for_built_in_plugins(request)


@cached_per_shape
def _key_for_built_in_plugins(request: Request) -> bytes:
    return _shorten((request if request.is_from_adapter else _blank_labels_group_and_selectors(request)).shape)


def _shorten(shape: bytes) -> bytes:
    return shape if len(shape) <= _MAX_KEY_BYTES else hashlib.blake2b(shape).digest()


def _blank_labels_group_and_selectors(request: Request) -> Request:
    """Blank the labels, the server group's name and the rules' selectors, so that many applications share one key.

    The built-in filters and weighers read these values anew for each decision. Preparing a built-in filter or weigher
    depends only on whether each value is present.
    """
    return replace(
        request,
        labels={"": ""} if request.labels else request.labels,
        group=request.group and replace(request.group, name=""),
        affinity=_without_selectors(request.affinity),
        anti_affinity=_without_selectors(request.anti_affinity),
        spread=_without_selectors(request.spread),
    )


def _without_selectors(rules: tuple[_Rule, ...]) -> tuple[_Rule, ...]:
    return tuple([replace(rule, selector="") if rule.selector else rule for rule in rules])
