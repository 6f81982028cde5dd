from shardsched.engine.plugins.base import Filter
from shardsched.model.request import Request


class AllHostsFilter(Filter):
    """Passes every host. To run no optional filters in a shard, enable only this one."""

    def applies(self, request: Request) -> bool:
        return False
