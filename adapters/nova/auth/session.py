"""Provides a keystoneauth session in which one timeout covers a whole call, including login and version discovery.

Login and discovery are separate HTTP requests. keystoneauth itself applies a call's timeout only to the request that
follows them.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import urllib3
from keystoneauth1 import exceptions, session
from keystoneauth1.loading import session as session_loading

# This timeout applies if neither the call nor the service's section of nova.conf sets one.
_DEFAULT_SECONDS = 10.0

_deadline: ContextVar[float | None] = ContextVar("deadline", default=None)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Make the HTTP requests in the `with` block raise ConnectTimeout once they have taken `seconds` together.

    Inside another `time_limit` block, the outer block's deadline applies instead.
    """
    token = _deadline.set(_deadline.get() or time.monotonic() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


class _TimeLimitedSession(session.Session):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._login_lock = threading.RLock()

    def get_auth_headers(self, *arguments: Any, **options: Any) -> Any:
        # The auth plugin's own lock has no timeout, so a caller could wait there for the logins of all earlier callers.
        # Callers wait for this lock instead, and give up at their deadline.
        if not self._login_lock.acquire(timeout=_seconds_left()):
            raise exceptions.ConnectTimeout("Another call's login to Keystone did not end in time")
        try:
            return super().get_auth_headers(*arguments, **options)
        finally:
            self._login_lock.release()

    def request(self, *arguments: Any, **options: Any) -> Any:
        try:
            # The login and the discovery are requests of their own, which are made inside this one.
            with time_limit(options.get("timeout") or self.timeout or _DEFAULT_SECONDS):
                return super().request(*arguments, **options)
        except exceptions.ConnectTimeout:
            # The pool's other connections are probably unresponsive too, so they are closed.
            self.session.close()
            raise


class TimeLimitedHttpAdapter(session.TCPKeepAliveAdapter):
    """Shortens each HTTP request's timeout to the time that is left in the current `time_limit` block."""

    def send(self, request: Any, *arguments: Any, **options: Any) -> Any:
        seconds = _seconds_left()
        options["timeout"] = urllib3.Timeout(total=min(seconds, options.get("timeout") or seconds))
        return super().send(request, *arguments, **options)


class SessionLoader(session_loading.Session):
    """Builds a time-limited session from the options in nova.conf."""

    @property
    def plugin_class(self) -> type[session.Session]:
        return _TimeLimitedSession


def _seconds_left() -> float:
    if (deadline := _deadline.get()) is None:
        return _DEFAULT_SECONDS
    if (seconds := deadline - time.monotonic()) <= 0:
        raise exceptions.ConnectTimeout("The call's time ran out before this request was sent")
    return seconds
