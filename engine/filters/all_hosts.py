from shardsched.engine.plugins.base import Filter
from shardsched.model.request import Request


class AllHostsFilter(Filter):
    """Passes every host. A shard that wants no filters lists only this one."""

    def applies(self, request: Request) -> bool:
        return False
