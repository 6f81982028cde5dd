"""Builds Nova's HostState objects for one request.

An attribute is loaded from Nova's databases only if an out-of-tree filter or weigher uses it.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

from nova.scheduler import host_manager

from .host_reads import Attributes, HostAttributeCaches, NodeInfo


class HostState(host_manager.HostState):  # type: ignore[misc]
    """Nova's HostState, with attributes that are filled in on first use. No other request sees changes to it."""

    def __init__(self, host: NodeInfo, read: Callable[[NodeInfo, str], Attributes]) -> None:
        self.uuid, self.host, self.nodename, self.cell_uuid = host[:4]
        self._node_info, self._read = host, read

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__"):
            for key, value in self._read(self._node_info, name).items():
                self.__dict__.setdefault(key, copy.copy(value) if isinstance(value, (dict, list)) else value)
        return object.__getattribute__(self, name)


def build_states(caches: HostAttributeCaches, hosts: Sequence[NodeInfo], resources: dict[str, int]) -> list[HostState]:
    refreshed = set()

    def read(host: NodeInfo, attribute: str) -> Attributes:
        cache = caches.cache_for(attribute)
        # A filter or weigher reads the same attribute of every host, so the first read loads it for all hosts.
        if cache not in refreshed:
            cache.refresh(hosts)
            refreshed.add(cache)
        return cache.attributes_of(host)

    states = [HostState(host, read) for host in hosts]
    for state in states:
        allocations = {state.uuid: {"resources": dict(resources)}}
        state.allocation_candidates = [{"allocations": allocations, "mappings": {"": [state.uuid]}}]
        state.limits = {}
    return states
