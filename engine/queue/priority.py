from shardsched.engine.framework.plugins import Plugin
from shardsched.model.request import Request


class Priority(Plugin):
    """Higher `priority` goes first. Ties go to the older request, as under any order."""

    def queue_key(self, request: Request) -> int:
        return -request.priority
