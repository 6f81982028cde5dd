from shardsched.engine.plugins.base import Plugin
from shardsched.model.request import Request


class Priority(Plugin):
    """Orders the queue by descending `priority`. Ties go to the older request."""

    def queue_key(self, request: Request) -> int:
        return -request.priority
