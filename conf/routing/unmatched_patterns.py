"""Finds the patterns in [route:NAME] sections that match nothing in the cloud, such as a misspelled flavor name."""

import fnmatch
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Final

from shardsched.conf.parsing.problems import Problem, quote_masked
from shardsched.conf.settings import Route
from shardsched.model.errors import suggestion

KnownValues = Mapping[str, Collection[str]]
"""Maps each key of a route, such as `flavor`, to the values that exist in the cloud. An extra spec is `key=value`."""

_NOUNS: Final = {
    "flavor": "flavor",
    "project": "project that has a server",
    "zone": "availability zone",
    "resources": "resource class that a host has",
    "traits": "trait that a host has",
    "extra_specs": "extra spec of a flavor",
}
_PROJECT_ID = re.compile(r"[0-9a-f-]{32,64}")


def find_unmatched_values(routes: Iterable[Route], cloud_values: KnownValues) -> Iterator[Problem]:
    """Yield a warning for each value that matches nothing. A key that is not in `cloud_values` is not checked."""
    for route in routes:
        for key, values in route.match.items():
            if key not in cloud_values:
                continue
            for value in values:
                pattern = "=".join(part.strip() for part in value.split("=", 1))
                if not any(fnmatch.fnmatchcase(name, pattern) for name in cloud_values[key]):
                    message = f"[route:{route.name}] {key}: {quote_masked(value)} matches no {_NOUNS[key]}"
                    hint = _suggest_fix(key, pattern, cloud_values[key])
                    yield Problem("routes", None, message + hint, is_error=False)


def _suggest_fix(key: str, pattern: str, names: Collection[str]) -> str:
    if key == "project":
        if _PROJECT_ID.fullmatch(pattern):
            return "; check the id, unless the project is new"
        return "; a route needs the project's id and not its name, and `openstack project list` shows both"
    if pattern.endswith("*"):
        # A pattern such as `gpu*` is too short to resemble a whole name, so compare it with prefixes of the names.
        length = len(pattern) - 1
        names = {f"{name[:end]}*" for name in names for end in (length, length + 1)}
    return suggestion(pattern, names) or "; correct the value, or remove it"
