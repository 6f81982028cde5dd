"""Converts sets of CPUs or NUMA nodes between bit masks and Linux's list format, such as `1-2,9-10`."""

import re
from collections.abc import Iterable, Iterator

from shardsched.model import limits
from shardsched.model.errors import InvalidInput, Path, quoted

_RANGE = re.compile(r"\s*(\d{1,9})(?:\s*-\s*(\d{1,9}))?\s*", re.ASCII)


def mask_of(numbers: Iterable[int]) -> int:
    return union(1 << number for number in numbers)


def union(masks: Iterable[int]) -> int:
    joined = 0
    for mask in masks:
        joined |= mask
    return joined


def bits(mask: int) -> Iterator[int]:
    """Yield each set bit as a mask of its own, lowest first."""
    while mask:
        lowest = mask & -mask
        yield lowest
        mask ^= lowest


def numbers_in(mask: int) -> tuple[int, ...]:
    return tuple(bit.bit_length() - 1 for bit in bits(mask))


def format_mask(mask: int) -> str:
    ranges = []
    while mask:
        lowest = mask & -mask
        # Adding the lowest set bit carries through the lowest run of set bits, and so clears exactly that run.
        run = mask & ~(mask + lowest)
        first, last = lowest.bit_length() - 1, run.bit_length() - 1
        ranges.append(f"{first}-{last}" if last > first else str(first))
        mask ^= run
    return ",".join(ranges)


def parse_mask(text: str, path: Path = ()) -> int:
    if not text.strip():
        return 0
    mask = 0
    for part in text.split(","):
        if match := _RANGE.fullmatch(part):
            first, last = int(match[1]), int(match[2] or match[1])
        if not match or not first <= last < limits.CPUS:
            cause = f"expected a list of numbers below {limits.CPUS}, such as '0-3,8', got {quoted(text)}"
            raise InvalidInput(cause, path)
        mask |= (2 << last) - (1 << first)
    return mask
