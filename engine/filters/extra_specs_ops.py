"""The operators that Nova allows in a flavor's extra specs, such as `>= 4` and `<or> ssd <or> nvme`."""

import operator

_COMPARISONS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge, "<=": operator.le}
_NUMERIC_OPERATORS = _COMPARISONS | {"=": operator.ge}
_STRING_OPERATORS = {f"s{sign}": test for sign, test in _COMPARISONS.items()} | {"s<": operator.lt, "s>": operator.gt}


def satisfies(value: str, spec: str) -> bool:
    """Return whether a host's value satisfies a spec. A spec without an operator must equal the value."""
    sign, *operands = spec.split() or [""]
    if sign == "<or>":
        return value in operands[::2]
    if sign == "<all-in>":
        return bool(operands) and all(operand in value for operand in operands)
    if sign == "<in>":
        return bool(operands) and operands[0] in value
    if sign in _STRING_OPERATORS:
        return bool(operands) and bool(_STRING_OPERATORS[sign](value, operands[0]))
    if sign in _NUMERIC_OPERATORS:
        try:
            return bool(operands) and bool(_NUMERIC_OPERATORS[sign](float(value), float(operands[0])))
        except ValueError:
            return False
    return value == spec
