"""Extra specs and hints prefixed `shardsched:`, through which a Nova request asks for rules that Nova lacks."""

from collections.abc import Callable, Mapping
from typing import Final

import msgspec

from shardsched.adapters.nova.spec_cloud import Unsupported
from shardsched.api.errors import quoted, suggestion
from shardsched.api.request import Request

PREFIX: Final = "shardsched:"

Extension = Callable[[Request, tuple[str, ...]], Request]
"""Gives the request with the key's values stated in it, or raises Refusal."""


def _profile(request: Request, values: tuple[str, ...]) -> Request:
    """It is no hint, since a tenant could then shed a shard's filters."""
    return msgspec.structs.replace(request, profile=values[0].strip())


EXTRA_SPECS: Final[Mapping[str, Extension]] = {f"{PREFIX}profile": _profile}
HINTS: Final[Mapping[str, Extension]] = {}


def extended(request: Request) -> Request:
    """An unknown key is refused, since whoever wrote it expects it to be enforced."""
    sources = (("extra spec", request.flavor.extra_specs, EXTRA_SPECS), ("hint", request.hints, HINTS))
    for noun, written, known in sources:
        for key, value in written.items():
            if key.lower().startswith(PREFIX):
                if key not in known:
                    raise Unsupported(f"the {noun} {quoted(key)} is not known{suggestion(key, known)}")
                request = known[key](request, (value,) if isinstance(value, str) else value)
    return request
