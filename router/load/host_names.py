"""Matches the names that hosts have in Prometheus to their names in the scheduler's inventory."""

from collections import Counter
from collections.abc import Collection, Sequence


def match_hosts(nodes: Sequence[tuple[str, str]], prometheus_names: Collection[str]) -> dict[str, str]:
    """Map each host to its name in Prometheus, if it has one. `nodes` has pairs of a host and its node's name.

    Either side's name may lack its domain. If a name could mean two hosts, only an exact match counts.
    """
    by_name = {name.lower(): name for name in prometheus_names}
    by_short_name: dict[str, list[str]] = {}
    for name in prometheus_names:
        by_short_name.setdefault(_without_domain(name), []).append(name)
    host_count_by_short_name = Counter(_without_domain(host) for host, _ in nodes)
    matches = {}
    for host, node in nodes:
        short_name = _without_domain(host)
        candidates = by_short_name.get(short_name, [])
        is_unambiguous = len(candidates) == host_count_by_short_name[short_name] == 1
        if exact := by_name.get(host.lower()) or by_name.get(node.lower()):
            matches[host] = exact
        # Match by short name only if at least one side has no domain. Two different domains mean two different hosts.
        elif is_unambiguous and not ("." in host and "." in candidates[0]):
            matches[host] = candidates[0]
    return matches


def _without_domain(name: str) -> str:
    return name.partition(".")[0].lower()
