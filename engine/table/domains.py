"""Counts instances per topology domain, such as a host or a rack.

A topology key is the host label, such as `rack`, whose values are the domains.

Each domain has an integer code that indexes the arrays, so a rule runs once per domain and not once per node.
"""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from shardsched.engine.columns import Mask, Vector
from shardsched.engine.lru_cache import Key, LruCache
from shardsched.model import limits
from shardsched.model.hosts.fleet import Node
from shardsched.model.labels.matching import MatchingInstances
from shardsched.model.labels.topology_counts import DomainCounts, TopologyCounts, domain_of

Codes = NDArray[np.intp]

# The code of the nodes that lack the label. Its count is always 0.
NO_DOMAIN: Final = 0

# Each topology key has one cached _DomainNumbering. This limit leaves room for all the keys of one request.
_MAX_NUMBERINGS = limits.RULES_PER_FIELD + 1
_MAX_COUNT_ARRAYS = 256


class _DomainNumbering:
    """The codes of one label's domains, assigned in order of first appearance."""

    def __init__(self, topology_key: str) -> None:
        self.topology_key = topology_key
        self.code_of: dict[str | None, int] = {None: NO_DOMAIN}

    def code_for_node(self, node: Node) -> int:
        return self.code_of.setdefault(domain_of(node.host, node.labels, self.topology_key), len(self.code_of))


class _CountsByCode:
    """Domain counts as an array indexed by code.

    `applied_changes` is the number of entries of `DomainCounts.changed` that the array includes.
    """

    def __init__(
        self, counts: DomainCounts, numbering: _DomainNumbering, node_codes: Codes, dtype: type[np.generic]
    ) -> None:
        self.numbering, self.node_codes, self.applied_changes = numbering, node_codes, len(counts.changed)
        self.values = np.zeros(len(numbering.code_of), dtype)
        # Domains that exist only in other shards map to NO_DOMAIN.
        by_domain = counts.by_domain
        codes = np.fromiter(map(numbering.code_of.get, by_domain, repeat(NO_DOMAIN)), np.intp, len(by_domain))
        self.values[codes] = True if dtype is np.bool_ else np.fromiter(by_domain.values(), dtype, len(codes))
        self.values[NO_DOMAIN] = 0


class DomainColumns:
    """The host table's columns about domains.

    The argument `column` takes a cache key and a function of a node, and returns the function's value for every node.
    """

    def __init__(self, column: Callable[[Key, Callable[[Node], int]], Codes]) -> None:
        self.topology_counts = TopologyCounts()
        self._column = column
        self._numberings: LruCache[_DomainNumbering] = LruCache(_MAX_NUMBERINGS)
        self._count_arrays: LruCache[_CountsByCode] = LruCache(_MAX_COUNT_ARRAYS)

    def codes(self, topology_key: str) -> Codes:
        """Return the code of each node's domain."""
        numbering = self.numbering(topology_key)
        return self._column(numbering, numbering.code_for_node)

    def has_label(self, topology_key: str) -> Mask:
        labelled: Mask = self.codes(topology_key) != NO_DOMAIN
        return labelled

    def names(self, topology_key: str, codes: Codes) -> tuple[str, ...]:
        names_by_code = list(self.numbering(topology_key).code_of)
        return tuple(name for code in codes.tolist() if (name := names_by_code[code]) is not None)

    def counts(self, matches: MatchingInstances) -> Vector:
        """Return the count of each domain, indexed by code. The caller must not modify the array."""
        return self._by_code(matches, np.float64)[0]

    def occupied(self, matches: MatchingInstances) -> Mask:
        """Return the nodes whose domain has any matching instance."""
        is_occupied, node_codes = self._by_code(matches, np.bool_)
        return is_occupied.take(node_codes)

    def numbering(self, topology_key: str) -> _DomainNumbering:
        """Return the numbering of the label's domains.

        A numbering never changes a code that it has assigned, so the object can serve as a cache key.
        """
        return self._numberings.get(topology_key, lambda: _DomainNumbering(topology_key))

    def replace_counts(self, topology_counts: TopologyCounts) -> None:
        self.topology_counts = topology_counts
        self._count_arrays.clear()

    def update_nodes(self, nodes: Sequence[Node]) -> None:
        """Record the labels of new or changed nodes, and discard the arrays that depend on the set of nodes."""
        self.topology_counts.relabel({node.host: node.labels for node in nodes})
        self._count_arrays.clear()

    def _by_code(self, matches: MatchingInstances, dtype: type[np.generic]) -> tuple[NDArray[Any], Codes]:
        """Return the counts by code, and the code of each node."""
        domain_counts, numbering = matches.counts, self.numbering(matches.topology_key)
        count_array = self._count_arrays.peek((domain_counts, dtype))
        if count_array is None or count_array.numbering is not numbering:
            count_array = _CountsByCode(domain_counts, numbering, self.codes(matches.topology_key), dtype)
            self._count_arrays.put((domain_counts, dtype), count_array)
        for domain in domain_counts.changed[count_array.applied_changes :]:
            if code := numbering.code_of.get(domain):
                count_array.values[code] = domain_counts.by_domain.get(domain, 0)
        count_array.applied_changes = len(domain_counts.changed)
        if not matches.own_domains:
            return count_array.values, count_array.node_codes
        # During a move, the counts include the request's own instance. Subtract it in a copy of the cached array.
        values = count_array.values.copy()
        for domain in matches.own_domains:
            if code := numbering.code_of.get(domain):
                values[code] = matches.count(domain)
        return values, count_array.node_codes
