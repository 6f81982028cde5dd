"""Filters that apply when all of a request's instances must share a host or another domain, such as a rack.

These filters run only for the first instance. The later instances must follow the first one into its domain, which
therefore needs capacity for every instance. `topology_key` is the host label that defines the domains.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from shardsched.engine.columns import Mask, Vector
from shardsched.engine.plugins.base import Filter
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts.fleet import Node
from shardsched.model.requests.request import HOST, Request


class DomainFitsAll(Filter):
    """Passes the hosts whose domain has enough capacity for all of the request's instances."""

    name = ""  # Each filter is named after the constraint that requires the shared domain.

    def __init__(self, topology_key: str, name: str, instance_limits: Sequence[Vector]) -> None:
        """Each vector in `instance_limits` comes from one filter, and gives each node's maximum number of instances."""
        self._topology_key, self.name, self._instance_limits = topology_key, name, instance_limits

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return self._capacity(hosts, request) >= len(request.instances)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        most = int(self._capacity(hosts, request)[left].max())
        where = "on one host" if self._topology_key == HOST else f"in one {self._topology_key}"
        return f"affinity needs all {len(request.instances)} instances {where}, and the most that fit is {most}"

    def _capacity(self, hosts: HostTable, request: Request) -> Vector:
        """Return, for each node, how many of the request's instances its whole domain can take."""
        by_node = count_fitting(hosts, hosts.free, request.resources)
        for limit in self._instance_limits:
            by_node = np.minimum(by_node, np.maximum(limit - hosts.instances, 0))
        codes = hosts.domains.codes(self._topology_key)  # Each node's domain, as an integer.
        # Sum the counts by domain, and then give each node the sum of its domain.
        capacity: Vector = np.bincount(codes, by_node).astype(np.float64).take(codes)
        if self._topology_key == HOST and request.group and request.group.host_limit:
            capacity = np.minimum(capacity, request.group.host_limit - hosts.members(request))
        return capacity


class UntriedDomains(Filter):
    """Excludes the domains in which an earlier attempt placed the first instance and then could not place the rest."""

    name = "group"

    def __init__(self, topology_keys: Collection[str], tried_nodes: Sequence[Node]) -> None:
        self._topology_keys, self._tried_nodes = topology_keys, tried_nodes

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        columns = [hosts.domains.codes(topology_key) for topology_key in self._topology_keys]
        untried_mask = np.ones(len(hosts), bool)
        # A node is untried if it differs from every tried node in at least one topology key.
        for row in map(hosts.row_of, self._tried_nodes):
            untried_mask &= functools.reduce(np.logical_or, (codes != codes[row] for codes in columns))
        return untried_mask

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        domain = " and ".join(self._topology_keys)
        return f"affinity needs all {len(request.instances)} instances in one {domain}, and none could take them all"


def count_fitting(hosts: HostTable, available: Callable[[str], Vector], amounts: Mapping[str, int]) -> Vector:
    """Return how many times `amounts` fits into each node's `available` resources.

    If every amount is 0, the count is infinite.
    """
    bounds = [available(name) // amount for name, amount in amounts.items() if amount]
    counts: Vector = np.maximum(np.min(bounds or [np.full(len(hosts), np.inf)], axis=0), 0)
    return counts
