"""Validation helpers for the request fields that several constraints have in common."""

from collections.abc import Callable, Mapping, Sequence
from typing import Final, TypeVar

from shardsched.model import limits, selectors
from shardsched.model.errors import InvalidInput, Path, quoted
from shardsched.model.labels.topology_counts import index_keys_by_requirement, term_of
from shardsched.model.requests.request import Affinity, Request, Spread
from shardsched.model.selectors import RawSelector
from shardsched.model.text.names import check_count, check_name

T = TypeVar("T")

_MAX_WEIGHT: Final = 100


def check_at(path: Path, check: Callable[[T], object], value: T) -> None:
    """Run `check` on the value. If it raises InvalidInput, add `path` to the front of the error's path."""
    try:
        check(value)
    except InvalidInput as error:
        raise error.under_path(*path) from None


def check_each(values: Sequence[T], check: Callable[[T], object], path: Path) -> None:
    check_count(len(values), limits.RULES_PER_FIELD, "entries", path)
    for index, value in enumerate(values):
        check_at((*path, index), check, value)


def check_labels(labels: Mapping[str, str], path: Path) -> None:
    check_count(len(labels), limits.RULES_PER_FIELD, "labels", path)
    for key, value in labels.items():
        check_name(key, (*path, key))
        if value:
            check_name(value, (*path, key))


def check_selector(raw: RawSelector) -> None:
    if isinstance(raw, str):
        check_count(len(raw), limits.SELECTOR_LENGTH, "characters in a selector", ())
        if not raw.isprintable():
            raise InvalidInput(f"the selector {quoted(raw)} has a control character or is not valid Unicode")
    else:
        check_labels(raw, ())
    if not selectors.parse(raw).requirements:
        raise InvalidInput("a selector cannot be empty")


def check_weight(weight: int | None) -> None:
    if weight is not None and not 1 <= weight <= _MAX_WEIGHT:
        raise InvalidInput(f"expected a whole number from 1 to {_MAX_WEIGHT}, got {quoted(weight)}", ("weight",))


def check_positive(number: int, path: Path) -> None:
    if not 1 <= number <= limits.AMOUNT:
        raise InvalidInput(f"expected a whole number from 1 to {limits.AMOUNT:,}, got {quoted(number)}", path)


def check_rule_count(request: Request) -> None:
    count = (len(request.affinity) + len(request.anti_affinity) + len(request.spread)) * len(request.instances)
    counted_items = "rule checks (the number of instances times the number of affinity, anti-affinity and spread rules)"
    check_count(count, limits.RULES_TIMES_INSTANCES, counted_items, ())


def check_term(request: Request, rule: Affinity | Spread) -> None:
    """Validate one affinity, anti-affinity or spread rule. Raises InvalidInput."""
    check_name(rule.over, ("over",))
    if rule.selector is not None:
        check_at(("selector",), check_selector, rule.selector)
        # Matching instances are looked up in an index of labels, so the selector must require at least one label.
        if not (index_keys := index_keys_by_requirement(term_of(request, rule))):
            cause = "this would match instances that have no labels; also require a label, as in 'app,app!=web'"
            raise InvalidInput(cause, ("selector",))
        check_count(len(index_keys[0]), limits.RULES_PER_FIELD, "values", ("selector",))
    if isinstance(rule, Affinity):
        check_weight(rule.weight)
