"""Profiles: named sets of plugins and weights, which a shard, a route or a request chooses."""

import re
from collections.abc import Collection

from shardsched.model.errors import quoted, suggestion

_NAME = re.compile(r"[a-z0-9_.-]{1,64}")


def profile_name(written: str) -> str:
    """In lower case, since oslo ignores the case of section names. Raises ValueError."""
    if not _NAME.fullmatch(written.lower()):
        raise ValueError("a profile's name is 1 to 64 letters, digits and . - _")
    return written.lower()


def no_such_profile(name: str, known: Collection[str]) -> str:
    listing = f"; the profiles are {', '.join(sorted(known))}" if known else "; no [profile:NAME] is configured"
    return f"there is no profile {quoted(name)}{suggestion(name, known) or listing}"
