from shardsched.api.request import Request
from shardsched.engine.plugins import Plugin


class Priority(Plugin):
    """Higher `priority` goes first. Ties go to the older request, as under any order."""

    def queue_key(self, request: Request) -> int:
        return -request.priority
