"""Detects a `select_destinations` call whose caller has given up.

If such a call were scheduled, nothing would release the capacity that it claimed.

A call can wait in the broker for 30 minutes, but Nova gives up after one minute. The message does not say when it was
sent, so the proof that the caller has given up must come from Nova's databases or from the caller's reply queue.
"""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Final

import sqlalchemy as sa

from shardsched.adapters.nova.databases.nova_databases import NovaDatabases
from shardsched.adapters.nova.objects.context import RequestContext
from shardsched.model.errors import SchedulerError
from shardsched.rpc.callers import Caller

LOG = logging.getLogger(__name__)

_RECENT_SECONDS: Final = 5.0  # A call is not checked if its API request is younger than this.
_POLL_SECONDS: Final = 0.5
# This is Nova's default rpc_response_timeout.
_DEFAULT_TIMEOUT_SECONDS: Final = 60.0
# If a server already exists, the conductor records one of these events around each call to the scheduler. Other events
# are ignored, because they can fail while the conductor is still waiting, as when a live migration's first destination
# rejects the server.
_CONDUCTOR_EVENTS: Final = (
    "conductor_migrate_server",
    "conductor_live_migrate_instance",
    "rebuild_server",
    "schedule_instances",
)
# These tables are not among the required ones in `databases.schemas`, because shardsched can schedule without them.
_MAPPINGS = sa.table("instance_mappings", *map(sa.column, ("instance_uuid", "cell_id", "queued_for_delete")))
_ACTIONS = sa.table("instance_actions", *map(sa.column, ("id", "instance_uuid", "request_id")))
_EVENTS = sa.table("instance_actions_events", *map(sa.column, ("action_id", "event", "result")))


class RouterStopping(Exception):
    """Raised when the router stops before it can tell whether a caller has gone or is only reconnecting."""


class AbandonedCalls:
    def __init__(self, databases: NovaDatabases) -> None:
        self._databases = databases
        self._stopping = threading.Event()

    def find_proof_of_abandonment(
        self, caller: Caller, context: RequestContext, instances: Sequence[str]
    ) -> str | None:
        """Return the proof as a message, or None if the caller may still be waiting. Raises RouterStopping."""
        timeout = caller.timeout or _DEFAULT_TIMEOUT_SECONDS
        # A call is never older than the API request that led to it. So if that request is recent, the call cannot have
        # timed out. If the request is old, the call may still be recent, so other proof is needed.
        age = context.seconds_since_api_request()
        if age is not None and abs(age) < min(_RECENT_SECONDS, timeout / 2):
            return None
        # The heartbeat restarts the caller's timeout. Send the heartbeat first. Otherwise the checks below could find
        # that the caller is still waiting, and the caller could time out a moment later.
        caller.send_heartbeat()
        try:
            return self._proof_in_nova(context.request_id, instances) or self._proof_in_broker(caller, timeout)
        except SchedulerError as error:
            LOG.warning("Cannot tell whether Nova still waits for request %s: %s", context.request_id, error)
            return None

    def stop_waiting(self) -> None:
        self._stopping.set()

    def _proof_in_nova(self, request_id: str, instances: Sequence[str]) -> str | None:
        query = sa.select(_MAPPINGS).where(_MAPPINGS.c.instance_uuid.in_(instances))
        mappings = self._databases.api.read(lambda connection: connection.execute(query).all())
        if not mappings or len(mappings) < len(instances):
            return None
        if all(row.queued_for_delete for row in mappings):
            return "its servers have been deleted"
        # A server that is being booted has no cell yet.
        if (cell_id := next(row.cell_id for row in mappings if not row.queued_for_delete)) is None:
            return None
        # If `list_cells` does not return the cell, it is cell0, where Nova puts the servers that it could not schedule.
        if not (cell := next((cell for cell in self._databases.list_cells() if cell.id == cell_id), None)):
            return "Nova has already failed the boot"
        failed_events = sa.select(_EVENTS.c.event).where(
            _EVENTS.c.action_id == _ACTIONS.c.id,
            _ACTIONS.c.instance_uuid == instances[0],
            _ACTIONS.c.request_id == request_id,
            _EVENTS.c.event.in_(_CONDUCTOR_EVENTS),
            _EVENTS.c.result == "Error",
        )
        with closing(self._databases.open_cell(cell)) as database:
            has_failed = database.read(lambda connection: connection.execute(failed_events).first())
        return "Nova has already failed the operation" if has_failed else None

    def _proof_in_broker(self, caller: Caller, timeout: float) -> str | None:
        # The caller may only be reconnecting. But once it has read nothing for its whole timeout, it has given up.
        deadline = time.monotonic() + timeout
        while not caller.is_listening():
            if time.monotonic() > deadline:
                return "no process reads its caller's reply queue"
            if self._stopping.wait(_POLL_SECONDS):
                raise RouterStopping
        return None
