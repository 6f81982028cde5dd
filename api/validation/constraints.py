"""Checking what requests and hosts say about labels and taints."""

from collections.abc import Callable, Mapping, Sequence
from typing import Final, TypeVar

from shardsched.model import limits
from shardsched.model.errors import InvalidInput, Path, quoted
from shardsched.model.inventory import Host
from shardsched.model.labels import selectors, taints
from shardsched.model.labels.selectors import RawSelector
from shardsched.model.labels.topology_counts import index_keys_of_term, term_of
from shardsched.model.names import check_count, check_name
from shardsched.model.request import HOST, Affinity, Group, Request, Spread

T = TypeVar("T")

_HEAVIEST: Final = 100


def check_constraints(request: Request) -> None:
    if request.group:
        _check_group(request.group)
    if request.runtime_class is not None:
        check_name(request.runtime_class, ("runtime_class",))
    if request.labels:
        _check_labels(request.labels, ("labels",))
    if isinstance(request.host_selector, tuple):
        if not request.host_selector:
            raise InvalidInput("list at least one selector, or leave the field out", ("host_selector",))
        _each(request.host_selector, _check_selector, ("host_selector",))
    elif request.host_selector is not None:
        _at(("host_selector",), _check_selector, request.host_selector)
    if request.tolerations:
        _each(request.tolerations, lambda text: check_name(text, ()), ("tolerations",))
        _each(request.tolerations, taints.parse_toleration, ("tolerations",))
    if request.host_preferences or request.affinity or request.anti_affinity:
        _check_rules(request)
    if request.spread:
        _check_spread(request)


def check_taints(host: Host, path: Path) -> None:
    for field, parse in (("taints", taints.parse_taint), ("conditions", taints.taint_of_condition)):
        for index, text in enumerate(getattr(host, field)):
            check_name(text, (*path, field, index))
        _each(getattr(host, field), parse, (*path, field))


def _at(path: Path, check: Callable[[T], object], value: T) -> None:
    try:
        check(value)
    except InvalidInput as fault:
        raise fault.within(*path) from None


def _each(values: Sequence[T], check: Callable[[T], object], path: Path) -> None:
    check_count(len(values), limits.RULES_PER_FIELD, "entries", path)
    for index, value in enumerate(values):
        _at((*path, index), check, value)


def _check_labels(labels: Mapping[str, str], path: Path) -> None:
    check_count(len(labels), limits.RULES_PER_FIELD, "labels", path)
    for key, value in labels.items():
        check_name(key, (*path, key))
        if value:
            check_name(value, (*path, key))


def _check_selector(written: RawSelector) -> None:
    if isinstance(written, str):
        check_count(len(written), limits.SELECTOR_LENGTH, "characters a selector", ())
        if not written.isprintable():
            raise InvalidInput(f"the selector {quoted(written)} has a control character or is not valid Unicode")
    else:
        _check_labels(written, ())
    if not selectors.parse(written).requirements:
        raise InvalidInput("a selector cannot be empty")


def _check_weight(weight: int | None) -> None:
    if weight is not None and not 1 <= weight <= _HEAVIEST:
        raise InvalidInput(f"expected a whole number from 1 to {_HEAVIEST}, got {quoted(weight)}", ("weight",))


def _check_question(request: Request, rule: Affinity | Spread) -> None:
    check_name(rule.over, ("over",))
    if rule.selector is not None:
        _at(("selector",), _check_selector, rule.selector)
        if not (anchors := index_keys_of_term(term_of(request, rule))):
            cause = "this would match instances that have no labels; also name one that they have, as in app,app!=web"
            raise InvalidInput(cause, ("selector",))
        check_count(len(anchors), limits.RULES_PER_FIELD, "values", ("selector",))


def _check_rules(request: Request) -> None:
    def check_affinity(rule: Affinity) -> None:
        _check_question(request, rule)
        _check_weight(rule.weight)

    _each(request.affinity, check_affinity, ("affinity",))
    _each(request.anti_affinity, check_affinity, ("anti_affinity",))
    _each(request.host_preferences, lambda rule: _check_weight(rule.weight), ("host_preferences",))
    for index, preference in enumerate(request.host_preferences):
        _at(("host_preferences", index, "selector"), _check_selector, preference.selector)


def _check_group(group: Group) -> None:
    check_name(group.over, ("group", "over"))
    if group.over != HOST and group.policy is None:
        raise InvalidInput("`over` needs a `policy`; to spread a group, use the request's `spread`", ("group", "over"))
    if group.over != HOST and group.policy == "anti-affinity" and (group.max_per_host or 1) > 1:
        cause = f"anti-affinity over {quoted(group.over)} allows one member in each; to allow more, use `spread`"
        raise InvalidInput(cause, ("group", "max_per_host"))


def _check_spread(request: Request) -> None:
    def check(rule: Spread) -> None:
        if rule.selector is None and request.group is None:
            raise InvalidInput("it counts the members of the request's `group`; give one, or give this a `selector`")
        _check_question(request, rule)
        for field, number in (("max_skew", rule.max_skew), ("min_domains", rule.min_domains)):
            if not 1 <= number <= limits.AMOUNT:
                cause = f"expected a whole number from 1 to {limits.AMOUNT:,}, got {quoted(number)}"
                raise InvalidInput(cause, (field,))

    _each(request.spread, check, ("spread",))
