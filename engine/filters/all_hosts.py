from shardsched.engine.framework.plugins import Filter
from shardsched.model.request import Request


class AllHostsFilter(Filter):
    """Removes no host. It is what to list for a shard that wants no filters."""

    def applies(self, request: Request) -> bool:
        return False
