"""Parses the values of command-line arguments."""

import argparse
import re
import time
from datetime import UTC, datetime

_SECONDS_BY_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_AGE = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhd])")


def parse_positive_int(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) > 0):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def parse_time(text: str) -> float:
    """Parse a date and time, or an age such as `12h` (12 hours ago). Return seconds since the epoch."""
    if age := _AGE.fullmatch(text):
        return max(0.0, time.time() - float(age[1]) * _SECONDS_BY_UNIT[age[2]])
    try:
        # Commands print times with the suffix " UTC". Accepting it lets the user paste such a time.
        moment = datetime.fromisoformat(text.removesuffix(" UTC"))
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).astimezone(UTC).timestamp()
    except (ValueError, OverflowError):
        expected = "expected an age such as 12h, or a time such as '2026-12-25 22:00'"
        raise argparse.ArgumentTypeError(f"{expected}, got {text!r}") from None
