"""Applies the `shardsched:` extra specs and hints, through which a Nova request asks for rules that Nova lacks."""

from collections.abc import Callable, Mapping
from typing import Final

from shardsched.adapters.nova.refusals import Unsupported
from shardsched.adapters.nova.request_spec import constraints
from shardsched.api.validation.runtime_classes import RuntimeClasses, overhead_of
from shardsched.constraints.registry import CONSTRAINTS
from shardsched.model.errors import InvalidInput, quoted, suggestion
from shardsched.model.requests.request import Request

PREFIX: Final = "shardsched:"

# An extension returns the request with one key's values applied, or raises Refusal or InvalidInput.
Extension = Callable[[Request, tuple[str, ...]], Request]

HINTS: Final[Mapping[str, Extension]] = {
    "shardsched:labels": constraints.add_labels,
    "shardsched:host_selector": constraints.add_host_selector,
    "shardsched:host_preferences": constraints.add_host_preferences,
    "shardsched:affinity": constraints.add_affinity,
    "shardsched:anti_affinity": constraints.add_anti_affinity,
    "shardsched:spread": constraints.add_spread,
    "shardsched:group_over": constraints.set_group_topology_key,
}
# Any user can set a hint, so only a flavor may set tolerations, a runtime class or a profile.
EXTRA_SPECS: Final[Mapping[str, Extension]] = {
    **HINTS,
    "shardsched:spread": constraints.add_flavor_spread,
    "shardsched:group_over": constraints.set_flavor_group_topology_key,
    "shardsched:profile": constraints.set_profile,
    "shardsched:tolerations": constraints.add_tolerations,
    constraints.RUNTIME_CLASS: constraints.set_runtime_class,
}


def apply_extensions(request: Request) -> Request:
    """Apply every `shardsched:` key. An unknown key is refused, because its author expects it to be enforced."""
    sources = (("extra spec", request.flavor.extra_specs, EXTRA_SPECS), ("hint", request.hints, HINTS))
    for source_name, entries, extensions in sources:
        for key, value in entries.items():
            if key.lower().startswith(PREFIX):
                if key not in extensions:
                    advice = "; only a flavor can set it" if key in EXTRA_SPECS else suggestion(key, extensions)
                    raise Unsupported.shown_to_tenant(f"the {source_name} {quoted(key)} is not known{advice}")
                try:
                    request = extensions[key](request, (value,) if isinstance(value, str) else value)
                    CONSTRAINTS.validate(request)
                except InvalidInput as error:
                    reason = f"the {source_name} {quoted(key)} is not valid: {error.cause}"
                    raise Unsupported.shown_to_tenant(reason) from None
    return request


def overhead(extra_specs: Mapping[str, str], classes: RuntimeClasses) -> Mapping[str, int]:
    """Return the resources that the flavor's runtime class adds to each instance."""
    if (name := extra_specs.get(constraints.RUNTIME_CLASS)) is None:
        return {}
    try:
        return overhead_of(name.strip(), classes)
    except InvalidInput as error:
        # The tenant does not get the cause, which names a section of the configuration or another runtime class.
        summary = f"the extra spec {quoted(constraints.RUNTIME_CLASS)} is not valid"
        raise Unsupported(f"{summary}: {error.cause}", summary) from None
