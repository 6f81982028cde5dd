"""The one exception that Nova's conductor understands."""

from typing import NoReturn

import oslo_messaging


class NoValidHost(Exception):
    """Arrives as Nova's own class: oslo.messaging rebuilds an exception from its module, name, `args` and `kwargs`."""

    __module__ = "nova.exception"

    def __init__(self, reason: str) -> None:
        super().__init__(f"No valid host was found. {reason}")
        self.reason = reason
        self.kwargs = {"reason": reason, "code": 500}


def answer_with(error: Exception) -> NoReturn:
    """Fail a call without the library logging it as a fault. The traceback that the caller gets ends here."""
    try:
        raise error from None
    except type(error):
        raise oslo_messaging.ExpectedException from None
