"""A census as columns. Each domain of a label has a code, so a rule is judged once for a domain and not for a node."""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from shardsched.engine.table.columns import Key, LruCache, Mask, Vector
from shardsched.model import limits
from shardsched.model.fleet import Node
from shardsched.model.labels.domain_rules import MatchingInstances
from shardsched.model.labels.topology_counts import DomainCounts, TopologyCounts, domain_of

Codes = NDArray[np.intp]

# The code of the nodes that lack the label. Its count is always 0.
NO_DOMAIN: Final = 0

# More than a request's spread can name, so that no numbering changes while it is judged.
_LABELS_KEPT = limits.RULES_PER_FIELD + 1
_VALUES_KEPT = 256


class _Numbering:
    """A label's domains, numbered as they are met."""

    def __init__(self, over: str) -> None:
        self.over = over
        self.code_of: dict[str | None, int] = {None: NO_DOMAIN}

    def read(self, node: Node) -> int:
        return self.code_of.setdefault(domain_of(node.host, node.labels, self.over), len(self.code_of))


class _Counted:
    """A tally by code, as of its first `seen` changes."""

    def __init__(self, tally: DomainCounts, domains: _Numbering, of_nodes: Codes, dtype: type[np.generic]) -> None:
        self.domains, self.of_nodes, self.seen = domains, of_nodes, len(tally.changed)
        self.values = np.zeros(len(domains.code_of), dtype)
        # Domains that only other shards have fall on NOWHERE.
        codes = np.fromiter(map(domains.code_of.get, tally.counts, repeat(NO_DOMAIN)), np.intp, len(tally.counts))
        self.values[codes] = True if dtype is np.bool_ else np.fromiter(tally.counts.values(), dtype, len(codes))
        self.values[NO_DOMAIN] = 0


class DomainColumns:
    def __init__(self, column: Callable[[Key, Callable[[Node], int]], Codes]) -> None:
        self.census = TopologyCounts()
        self._column = column
        self._domains: LruCache[_Numbering] = LruCache(_LABELS_KEPT)
        self._counted: LruCache[_Counted] = LruCache(_VALUES_KEPT)

    def codes(self, over: str) -> Codes:
        """The code of each node's domain."""
        domains = self._of(over)
        return self._column(domains, domains.read)

    def names(self, over: str, codes: Codes) -> tuple[str, ...]:
        known = list(self._of(over).code_of)
        return tuple(name for code in codes.tolist() if (name := known[code]) is not None)

    def counts(self, company: MatchingInstances) -> Vector:
        """By code. Do not change it."""
        return self._by_code(company, np.float64)[0]

    def beside(self, company: MatchingInstances) -> Mask:
        """The nodes whose domain holds any."""
        occupied, of_nodes = self._by_code(company, np.bool_)
        return occupied.take(of_nodes)

    def numbering(self, over: str) -> Key:
        """The same for as long as the label's codes are."""
        return self._of(over)

    def replace(self, census: TopologyCounts) -> None:
        self.census = census
        self._counted.clear()

    def renew(self, nodes: Sequence[Node]) -> None:
        """These nodes are new or have changed, and others may have gone."""
        self.census.relabel({node.host: node.labels for node in nodes})
        self._counted.clear()

    def _by_code(self, company: MatchingInstances, dtype: type[np.generic]) -> tuple[NDArray[Any], Codes]:
        """With each node's code."""
        tally, domains = company.tally, self._of(company.over)
        if (counted := self._counted.peek((tally, dtype))) is None or counted.domains is not domains:
            self._counted.put((tally, dtype), counted := _Counted(tally, domains, self.codes(company.over), dtype))
        for domain in tally.changed[counted.seen :]:
            if code := domains.code_of.get(domain):
                counted.values[code] = tally.counts.get(domain, 0)
        counted.seen = len(tally.changed)
        if not company.own:
            return counted.values, counted.of_nodes
        values = counted.values.copy()
        for domain in company.own:
            if code := domains.code_of.get(domain):
                values[code] = company.count(domain)
        return values, counted.of_nodes

    def _of(self, over: str) -> _Numbering:
        return self._domains.get(over, lambda: _Numbering(over))
