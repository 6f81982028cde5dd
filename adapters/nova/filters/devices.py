"""Filters that a nova.conf may list, and that have nothing to say of a plain request.

A request that needs either never gets this far: translating it refuses it by name.
"""

from shardsched.api.request import Request
from shardsched.engine import Filter


class NUMATopologyFilter(Filter):
    def applies(self, request: Request) -> bool:
        return False


class PciPassthroughFilter(Filter):
    def applies(self, request: Request) -> bool:
        return False
