"""Matches the names that hosts have in Prometheus to their names in the ledger."""

from collections import Counter
from collections.abc import Collection, Sequence


def match_hosts(nodes: Sequence[tuple[str, str]], measured: Collection[str]) -> dict[str, str]:
    """Return, for each host, its name in `measured`. `nodes` lists each host with the name of its node.

    The name in the ledger or the name in Prometheus may lack its domain. A name that could mean two hosts matches
    neither, unless it is an exact match.
    """
    by_name = {name.lower(): name for name in measured}
    by_short_name: dict[str, list[str]] = {}
    for name in measured:
        by_short_name.setdefault(_short(name), []).append(name)
    hosts_with_short_name = Counter(_short(host) for host, _ in nodes)
    matches = {}
    for host, node in nodes:
        short_name = _short(host)
        candidates = by_short_name.get(short_name, [])
        if exact := by_name.get(host.lower()) or by_name.get(node.lower()):
            matches[host] = exact
        elif len(candidates) == hosts_with_short_name[short_name] == 1 and not ("." in host and "." in candidates[0]):
            matches[host] = candidates[0]
    return matches


def _short(name: str) -> str:
    return name.partition(".")[0].lower()
