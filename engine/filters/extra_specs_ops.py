"""The operators that Nova allows in a flavor's extra specs, such as `>= 4` and `<or> ssd <or> nvme`."""

import operator

_ORDER = {
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    "<=": operator.le,
}
_ON_NUMBERS = _ORDER | {"=": operator.ge}
_ON_TEXT = {f"s{sign}": compare for sign, compare in (_ORDER | {"<": operator.lt, ">": operator.gt}).items()}


def satisfies(value: str, spec: str) -> bool:
    """Whether a host's value meets a spec. A spec that starts with no operator must equal the value."""
    sign, *operands = spec.split() or [""]
    if sign == "<or>":
        return value in operands[::2]
    if sign == "<all-in>":
        return bool(operands) and all(operand in value for operand in operands)
    if sign == "<in>":
        return bool(operands) and operands[0] in value
    if sign in _ON_TEXT:
        return bool(operands) and bool(_ON_TEXT[sign](value, operands[0]))
    if sign in _ON_NUMBERS:
        try:
            return bool(operands) and bool(_ON_NUMBERS[sign](float(value), float(operands[0])))
        except ValueError:
            return False
    return value == spec
