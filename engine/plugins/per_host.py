"""Base classes for filters and weighers that look at one host at a time.

Such plugins are simpler to write than those that compute on the whole host table, but slower.
"""

from collections.abc import Mapping

import numpy as np

from shardsched.engine.columns import Mask, Vector
from shardsched.engine.plugins.base import Filter, Weigher
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts.fleet import Node
from shardsched.model.requests.request import Request


class HostView:
    """A view of one row of the host table. For anything that its properties do not give, use `.node`."""

    __slots__ = ("_hosts", "_row", "node")

    def __init__(self, hosts: HostTable, row: int, node: Node) -> None:
        self._hosts, self._row, self.node = hosts, row, node

    @property
    def name(self) -> str:
        return self.node.host

    @property
    def labels(self) -> Mapping[str, str]:
        return self.node.labels

    @property
    def instances(self) -> int:
        """The number of instances on the host."""
        return int(self._hosts.instances[self._row])

    def free(self, resource_class: str) -> float:
        return float(self._hosts.free(resource_class)[self._row])


class HostFilter(Filter):
    def accepts(self, host: HostView, request: Request) -> bool:
        raise NotImplementedError

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return np.array([self.accepts(HostView(hosts, *each), request) for each in enumerate(hosts.nodes)], bool)


class HostWeigher(Weigher):
    def score(self, host: HostView, request: Request) -> float:
        raise NotImplementedError

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        return np.array([self.score(HostView(hosts, *each), request) for each in enumerate(hosts.nodes)], float)
