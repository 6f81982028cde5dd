from shardsched.api.request import Request
from shardsched.engine.plugins import Filter


class AllHostsFilter(Filter):
    """Removes no host. It is what to list for a shard that wants no filters."""

    def applies(self, request: Request) -> bool:
        return False
