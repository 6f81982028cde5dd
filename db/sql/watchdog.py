"""Closes database connections that have stopped answering, such as those behind a proxy whose backend has died.

Such a proxy still acknowledges packets, so TCP notices nothing. A fixed timeout cannot be both short enough for a claim
and long enough for a schema migration. So when a reply is late, the watchdog sends a probe: it asks the server over a
new connection whether the statement is still running. It closes the old connection only if the statement is not
running, or if probes get no answer for a long time.
"""

import logging
import threading
import weakref
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any, Final

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from shardsched.concurrency.periodic import PeriodicTasks
from shardsched.concurrency.threads import run_in_thread
from shardsched.db.sql import server_sessions, watched_connection
from shardsched.db.sql.watched_connection import WatchedConnection

LOG = logging.getLogger(__name__)

_CHECK_SECONDS: Final = 0.5
_PROBE_AFTER_SECONDS: Final = 2.0
# A connection is closed after this much silence if a probe shows that the server is not running its statement.
_SILENT_SECONDS: Final = 6.0
# A connection is closed after this much silence if probes get no answer either. This limit is longer, because
# reconnecting would gain nothing, and the server may only be overloaded.
UNREACHABLE_SECONDS: Final = 30.0
# A probe tries several connections, because a load balancer may send one to a server that does not know the session.
_CONNECTIONS_PER_PROBE: Final = 3
_INFO_KEY: Final = "watched_connection"


def start_wait(connection: sa.Connection, *_: object) -> None:
    """Mark the connection as waiting for the server. Only code that bypasses SQLAlchemy has to call this."""
    if not connection.invalidated and (watched := connection.info.get(_INFO_KEY)):
        watched.waiting_since = watched.clock()


def end_wait(connection: sa.Connection) -> None:
    if watched := connection.info.get(_INFO_KEY):
        watched.waiting_since = None


class Watchdog:
    """Watches the connections of one database. `on_silence` is called just before a silent connection is closed."""

    def __init__(self, location: str, on_silence: Callable[[], None]) -> None:
        self._location, self._on_silence = location, on_silence
        self._connections: weakref.WeakSet[WatchedConnection] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._tasks: PeriodicTasks | None = None
        self._last_probe: Future[None] | None = None
        self._probe_engine: sa.Engine
        # The time in seconds. Only `_check` advances it, so it stops while this process is frozen or starved of CPU.
        self._now = 0.0
        # How many silent connections were closed because probes got no answer either.
        self.unreachable_count = 0

    def set_probe_engine(self, engine: sa.Engine) -> None:
        """Set the engine through which the watchdog asks the server about late replies.

        The engine must have no pool, because a probe needs new connections. The watchdog never sets `is_logged_in` on
        this engine's connections. It therefore closes them when the login timeout (`connect_seconds`) passes in
        silence, even if they are already running the probe's queries.
        """
        self._probe_engine = engine
        sa.event.listen(engine, "do_connect", self._connect)

    def watch(self, engine: sa.Engine) -> None:
        def on_checkout_or_checkin(_connection: object, record: Any, *_: object) -> None:
            if watched := record.info.get(_INFO_KEY):
                watched.is_logged_in, watched.waiting_since = True, None

        def after_statement(connection: sa.Connection, *arguments: Any) -> None:
            *_, context, _is_executemany = arguments
            # The rows of a streamed result are read later, so that connection is still waiting for the server.
            if not (context and context.execution_options.get("stream_results")):
                end_wait(connection)

        sa.event.listen(engine, "do_connect", self._connect)
        for event in ("checkout", "checkin"):
            sa.event.listen(engine, event, on_checkout_or_checkin)
        for event in ("before_cursor_execute", "commit", "rollback"):
            sa.event.listen(engine, event, start_wait)
        sa.event.listen(engine, "after_cursor_execute", after_statement)

    def close(self) -> None:
        with self._lock:
            tasks, self._tasks = self._tasks, None
        if tasks:
            tasks.stop()

    def _connect(self, dialect: sa.Dialect, record: Any, arguments: list[Any], options: dict[str, Any]) -> Any:
        def watch(watched: WatchedConnection) -> None:
            watched.clock, watched.waiting_since = lambda: self._now, self._now
            record.info[_INFO_KEY] = watched
            with self._lock:
                self._connections.add(watched)
                if self._tasks is None:
                    self._tasks = PeriodicTasks()
                    self._tasks.start("watch the database's connections", _CHECK_SECONDS, self._check)

        return watched_connection.connect(dialect, arguments, options, watch)

    def _check(self) -> None:
        self._now += _CHECK_SECONDS
        with self._lock:
            connections = list(self._connections)
        late_by_session = {}
        for watched in connections:
            if (since := watched.waiting_since) is None or self._now - since < _PROBE_AFTER_SECONDS:
                continue
            if watched.has_unread_data():
                watched.last_sign_of_life = self._now
            self._close_if_silent(watched, max(since, watched.last_sign_of_life))
            if watched.is_logged_in and watched.session and watched.waiting_since is not None:
                late_by_session[watched.session] = watched
        if late_by_session and (self._last_probe is None or self._last_probe.done()):
            self._last_probe = run_in_thread(lambda: self._probe(late_by_session))

    def _close_if_silent(self, watched: WatchedConnection, silent_since: float) -> None:
        seconds = self._now - silent_since
        # Trust an "idle" report only from a probe that was sent late in the silence. An earlier probe may have reached
        # the server before the statement did.
        is_session_idle = watched.last_found_idle >= silent_since + _SILENT_SECONDS - _PROBE_AFTER_SECONDS
        if not watched.is_logged_in:
            if seconds > watched.connect_seconds:
                watched.waiting_since = None
                watched.shut_down()
        elif seconds > (_SILENT_SECONDS if is_session_idle else UNREACHABLE_SECONDS):
            watched.waiting_since = None
            if not is_session_idle:
                self.unreachable_count += 1
            self._on_silence()
            if watched.shut_down():
                cause = "the server is not running its statement" if is_session_idle else "new connections also fail"
                message = "Closed a connection to the database %s that was silent for %d s; %s"
                LOG.warning(message, self._location, seconds, cause)

    def _probe(self, late_by_session: dict[str, WatchedConnection]) -> None:
        asked_at = self._now
        with suppress(DBAPIError):
            is_busy = self._read_busy(late_by_session)
            for name, watched in late_by_session.items():
                if is_busy.get(name):
                    watched.last_sign_of_life = self._now
                else:
                    watched.last_found_idle = asked_at

    def _read_busy(self, sessions: Collection[str]) -> dict[str, bool]:
        is_busy: dict[str, bool] = {}
        # The connections stay open together, so that a least-connections balancer sends each to a different server.
        with ExitStack() as stack:
            for _ in range(_CONNECTIONS_PER_PROBE):
                connection = stack.enter_context(self._probe_engine.connect())
                is_busy |= server_sessions.read_busy(connection, sessions)
                server_sessions.end_frozen_blockers(connection, sessions)
                if len(is_busy) == len(sessions):
                    break
        return is_busy
