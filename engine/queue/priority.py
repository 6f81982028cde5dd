"""A plugin that orders the queue by descending `priority`. Ties go to the older request."""

from shardsched.engine.plugins.base import Plugin
from shardsched.model.requests.request import Request


class Priority(Plugin):
    def queue_key(self, request: Request) -> int:
        return -request.priority
