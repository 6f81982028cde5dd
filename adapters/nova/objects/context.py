"""Holds the parts of an RPC call's context that shardsched reads. It never keeps the auth token."""

import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, Final

from oslo_context import context as oslo_context

_VALID_ID = re.compile(r"[\w.:-]{1,255}", re.ASCII)
_IDENTITY_KEYS: Final = (
    *("user", "user_id", "user_name", "user_domain", "user_identity", "roles", "is_admin", "system_scope", "domain"),
    *("project", "project_id", "project_name", "project_domain", "timestamp"),
)


class RequestContext:
    """The request ids and the caller's identity, from the context of one RPC call."""

    def __init__(self, context: Mapping[str, Any]) -> None:
        self.request_id = _read_id(context, "request_id") or f"req-{uuid.uuid4()}"
        self.global_request_id = _read_id(context, "global_request_id")
        self.identity = {key: context.get(key) for key in _IDENTITY_KEYS}

    def seconds_since_api_request(self) -> float | None:
        """Return the age of the API request that led to this call. The call itself can be much younger."""
        try:
            began_at = datetime.fromisoformat(str(self.identity["timestamp"])).replace(tzinfo=UTC)
        except ValueError:
            return None
        return (datetime.now(UTC) - began_at).total_seconds()

    def redacted_copy(self) -> dict[str, Any]:
        """Return the context to send with a notification. oslo.messaging calls this method."""
        return self.identity | {"request_id": self.request_id, "global_request_id": self.global_request_id}

    @contextmanager
    def ids_in_log_lines(self) -> Iterator[None]:
        """Have oslo.log add the request's ids to this thread's log lines, as it does in Nova's own services."""
        ids: dict[str, Any] = {key: _read_id(self.identity, key) for key in ("user_id", "project_id")}
        # oslo.context's constructor makes the new object the thread's current context, where oslo.log reads the ids.
        oslo_context.RequestContext(request_id=self.request_id, global_request_id=self.global_request_id, **ids)
        try:
            yield
        finally:
            # The thread serves other calls later, and oslo.context has no public way to clear its context.
            oslo_context._request_store.context = None


def _read_id(context: Mapping[str, Any], key: str) -> str | None:
    value = context.get(key)
    return value if isinstance(value, str) and _VALID_ID.fullmatch(value) else None
