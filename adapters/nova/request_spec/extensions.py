"""Extra specs and hints prefixed `shardsched:`, through which a Nova request asks for rules that Nova lacks."""

from collections.abc import Callable, Mapping
from typing import Final

import msgspec

from shardsched.adapters.nova.request_spec import constraints
from shardsched.adapters.nova.request_spec.cloud import Unsupported
from shardsched.api.validation.constraints import check_constraints
from shardsched.api.validation.runtime_classes import RuntimeClasses, overhead_of
from shardsched.model.errors import InvalidInput, quoted, suggestion
from shardsched.model.request import Request

PREFIX: Final = "shardsched:"

Extension = Callable[[Request, tuple[str, ...]], Request]
"""Gives the request with the key's values stated in it, or raises Refusal or InvalidInput."""


def _profile(request: Request, values: tuple[str, ...]) -> Request:
    return msgspec.structs.replace(request, profile=values[0].strip())


HINTS: Final[Mapping[str, Extension]] = {
    "shardsched:labels": constraints.labels,
    "shardsched:host_selector": constraints.host_selector,
    "shardsched:host_preferences": constraints.host_preferences,
    "shardsched:affinity": constraints.affinity,
    "shardsched:anti_affinity": constraints.anti_affinity,
    "shardsched:spread": constraints.spread,
    "shardsched:group_over": constraints.group_over,
}
# Any user can give a hint, so what opens hosts to a server, sizes it or sheds a filter is the flavor's alone.
EXTRA_SPECS: Final[Mapping[str, Extension]] = {
    **HINTS,
    "shardsched:spread": constraints.flavor_spread,
    "shardsched:group_over": constraints.flavor_group_over,
    "shardsched:profile": _profile,
    "shardsched:tolerations": constraints.tolerations,
    constraints.RUNTIME_CLASS: constraints.runtime_class,
}


def extended(request: Request) -> Request:
    """An unknown key is refused, since whoever wrote it expects it to be enforced."""
    sources = (("extra spec", request.flavor.extra_specs, EXTRA_SPECS), ("hint", request.hints, HINTS))
    for noun, written, known in sources:
        for key, value in written.items():
            if key.lower().startswith(PREFIX):
                if key not in known:
                    hint = "; only a flavor can set it" if key in EXTRA_SPECS else suggestion(key, known)
                    raise Unsupported(f"the {noun} {quoted(key)} is not known{hint}")
                try:
                    request = known[key](request, (value,) if isinstance(value, str) else value)
                    check_constraints(request)
                except InvalidInput as fault:
                    raise Unsupported(f"the {noun} {quoted(key)} is not valid: {fault.cause}") from None
    return request


def overhead(extra_specs: Mapping[str, str], classes: RuntimeClasses) -> Mapping[str, int]:
    """What the flavor's runtime class adds to each instance."""
    if (name := extra_specs.get(constraints.RUNTIME_CLASS)) is None:
        return {}
    try:
        return overhead_of(name.strip(), classes)
    except InvalidInput as fault:
        raise Unsupported(f"the extra spec {quoted(constraints.RUNTIME_CLASS)} is not valid: {fault.cause}") from None
