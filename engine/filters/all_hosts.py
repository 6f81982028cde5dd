"""A filter that passes every host. To run no optional filters in a shard, enable only this filter."""

from shardsched.engine.plugins.base import Filter
from shardsched.model.requests.request import Request


class AllHostsFilter(Filter):
    def applies(self, request: Request) -> bool:
        return False
