"""Parses the values of `shardsched:` extra specs and hints into request fields. A `;` separates several rules."""

import re
from collections.abc import Iterator
from typing import Any, Final

from msgspec.structs import replace

from shardsched.model import limits, selectors
from shardsched.model.errors import InvalidInput, quoted
from shardsched.model.requests.request import HOST, Affinity, Preference, Request, Spread
from shardsched.model.text.names import check_count

RUNTIME_CLASS: Final = "shardsched:runtime_class"

# The values of one key. An extra spec has one value, and a hint can have several.
Values = tuple[str, ...]

_NUMBER = re.compile(r"[0-9]{1,15}")
# These options of a rule take no value.
_FLAGS = ("soft", "honor_taints")


def add_labels(request: Request, values: Values) -> Request:
    """Add labels. The flavor's labels are parsed first, and a hint cannot change them."""
    parsed = {}
    for item in _split_items(values, ";,"):
        key, sign, value = (part.strip() for part in item.partition("="))
        if not sign:
            raise InvalidInput(f"expected KEY=VALUE, got {quoted(item)}")
        parsed[key] = value
    return replace(request, labels=parsed | request.labels)


def add_host_selector(request: Request, values: Values) -> Request:
    """Add host selectors. Each value lists alternatives, and a host must match one alternative from each value.

    A hint can therefore only narrow the hosts that the flavor allows.
    """
    any_of = [str(selector) for selector in selectors.alternatives(request.host_selector)]
    for value in values:
        alternatives = _split_items((value,))
        check_count(len(any_of) * len(alternatives), limits.RULES_PER_FIELD, "selectors", ())
        # Pair each existing alternative with each added one. A comma means "and", so a host must match both of a pair.
        any_of = [f"{existing},{added}" for existing in any_of for added in alternatives] if any_of else alternatives
    return replace(request, host_selector=tuple(any_of))


def add_host_preferences(request: Request, values: Values) -> Request:
    rules = (Preference(text, **options) for text, options in _parse_rules(values, "weight"))
    return replace(request, host_preferences=(*request.host_preferences, *rules))


def add_tolerations(request: Request, values: Values) -> Request:
    return replace(request, tolerations=(*request.tolerations, *_split_items(values, ";,")))


def add_affinity(request: Request, values: Values) -> Request:
    return replace(request, affinity=(*request.affinity, *_parse_affinities(values)))


def add_anti_affinity(request: Request, values: Values) -> Request:
    return replace(request, anti_affinity=(*request.anti_affinity, *_parse_affinities(values)))


def add_spread(request: Request, values: Values) -> Request:
    return replace(request, spread=(*request.spread, *_parse_spreads(values)))


def add_flavor_spread(request: Request, values: Values) -> Request:
    """Add a flavor's spread rules.

    A rule with no selector applies to the server group, so the rule is dropped if the server is in no group.
    """
    return replace(request, spread=tuple(rule for rule in _parse_spreads(values) if rule.selector or request.group))


def set_group_topology_key(request: Request, values: Values) -> Request:
    """Make the server group's policy apply to each value of a host label, such as `rack`, rather than to each host."""
    if request.group is None:
        raise InvalidInput("the server is in no group")
    if request.group.policy == "affinity":
        cause = "nova-compute rejects a member of an affinity group that is on another host; use soft-affinity"
        raise InvalidInput(cause)
    topology_key, *extra_labels = _split_items(values)
    if extra_labels:
        raise InvalidInput("expected only one label")
    if request.group.over not in (HOST, topology_key):
        raise InvalidInput(f"the flavor already sets the group's label to {quoted(request.group.over)}")
    return replace(request, group=replace(request.group, over=topology_key))


def set_flavor_group_topology_key(request: Request, values: Values) -> Request:
    return set_group_topology_key(request, values) if request.group else request


def set_runtime_class(request: Request, values: Values) -> Request:
    """Record the runtime class. Its overhead was added to `resources` earlier, because Placement must allocate it."""
    # `own_resources` is set only to mark the overhead as added. Otherwise validation would add it a second time.
    return replace(request, runtime_class=values[0].strip(), own_resources=request.resources)


def set_profile(request: Request, values: Values) -> Request:
    return replace(request, profile=values[0].strip())


def _parse_affinities(values: Values) -> Iterator[Affinity]:
    return (Affinity(text, **options) for text, options in _parse_rules(values, "over", "weight"))


def _parse_spreads(values: Values) -> Iterator[Spread]:
    for text, options in _parse_rules(values, "over", "max_skew", "min_domains", *_FLAGS):
        if "over" not in options and re.search(r"[\s=]", text):
            expected = "'LABEL' or 'SELECTOR over LABEL', then any options, as in 'rack max_skew 2'"
            raise InvalidInput(f"expected {expected}; got {quoted(text)}")
        yield Spread(selector=text, **options) if "over" in options else Spread(text, **options)


def _parse_rules(values: Values, *option_names: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each rule's text and the options that follow it, as in `app=db over rack weight 50`."""
    for item in _split_items(values):
        words, options = item.split(), dict[str, Any]()
        while len(words) > 1:  # Take options from the end, until only the rule's text is left.
            if words[-1] in _FLAGS and words[-1] in option_names and words[-2] not in ("over", "="):
                options[words.pop()] = True
            elif len(words) > 2 and words[-2] in option_names and words[-2] not in (*options, *_FLAGS):
                value, name = words.pop(), words.pop()
                if name != "over" and not _NUMBER.fullmatch(value):
                    raise InvalidInput(f"{name} takes a whole number, got {quoted(value)}")
                options[name] = value if name == "over" else int(value)
            else:
                break
        yield " ".join(words), options


def _split_items(values: Values, separators: str = ";") -> list[str]:
    items = [part.strip() for value in values for part in re.split(f"[{separators}]", value) if part.strip()]
    if not items:
        raise InvalidInput("the value is empty")
    return items
