"""Returns errors to RPC callers in the form that nova-conductor expects."""

from typing import NoReturn

import oslo_messaging


class NoValidHost(Exception):
    """Stands in for Nova's NoValidHost.

    In the caller, oslo.messaging uses this exception's module, name and arguments to build Nova's own exception.
    """

    __module__ = "nova.exception"

    def __init__(self, reason: str) -> None:
        super().__init__(f"No valid host was found. {reason}")
        self.reason = reason
        self.kwargs = {"reason": reason, "code": 500}


def raise_to_caller(error: Exception) -> NoReturn:
    """Fail the RPC call as an expected error, which is not logged. The caller's traceback shows only this function."""
    # ExpectedException wraps the exception that is currently being handled, so `error` must first be raised and caught.
    try:
        raise error from None
    except type(error):
        raise oslo_messaging.ExpectedException from None
