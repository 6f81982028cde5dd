"""The operators that Nova allows in a flavor's extra specs, such as `>= 4` and `<or> ssd <or> nvme`."""

import operator
from collections.abc import Callable

_COMPARISONS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge, "<=": operator.le}
_NUMERIC_OPERATORS = _COMPARISONS | {"=": operator.ge}  # In Nova, `= 4` means "at least 4".
_STRING_OPERATORS = {f"s{sign}": test for sign, test in _COMPARISONS.items()} | {"s<": operator.lt, "s>": operator.gt}


def parse_spec(spec: str) -> Callable[[str], bool]:
    """Return a test of whether a host's value satisfies a spec. A spec without an operator must equal the value.

    The spec is parsed once, here, so that a long spec does not slow down the test of each host.
    """
    operator_name, *operands = spec.split() or [""]
    if operator_name == "<or>":
        # Every second word is another `<or>`.
        return frozenset(operands[::2]).__contains__
    if operator_name in ("<in>", "<all-in>"):
        required = frozenset(operands if operator_name == "<all-in>" else operands[:1])
        return lambda value: bool(required) and all(operand in value for operand in required)
    if operator_name in _STRING_OPERATORS:
        return lambda value: bool(operands) and bool(_STRING_OPERATORS[operator_name](value, operands[0]))
    if operator_name in _NUMERIC_OPERATORS:
        compare, wanted = _NUMERIC_OPERATORS[operator_name], _number(operands[0]) if operands else None
        return lambda value: wanted is not None and (number := _number(value)) is not None and compare(number, wanted)
    return lambda value: value == spec


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
