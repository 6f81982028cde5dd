"""Closes database connections that have stopped answering, such as those behind a proxy whose backend has died.

Such a proxy still acknowledges packets, so TCP notices nothing. A fixed timeout cannot be both short enough for a claim
and long enough for a migration. So when a reply is late, the watchdog asks the server over a new connection whether it
is still running the statement, and closes the old connection only if it is not.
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
_ASK_AFTER_SECONDS: Final = 2.0
_SILENT_SECONDS: Final = 6.0
# If new connections do not work either, closing the old one gains nothing, and the server may only be overloaded.
UNREACHABLE_SECONDS: Final = 30.0
# A load balancer may send a new connection to another server of a cluster, which does not know the session.
_CONNECTIONS_PER_QUESTION: Final = 3
_INFO_KEY: Final = "watched_connection"


def start_wait(connection: sa.Connection, *_: object) -> None:
    """Note that the connection waits for the server. Only code that bypasses SQLAlchemy has to call this."""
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
        self._question: Future[None] | None = None
        self._question_engine: sa.Engine
        # This clock counts the checks, so it stands still while this process is frozen or starved of CPU time.
        self._now = 0.0
        # How many connections were closed because the server answered neither them nor new ones.
        self.times_given_up = 0

    def ask_through(self, engine: sa.Engine) -> None:
        """Set the engine through which the watchdog asks the server about late replies.

        The engine must have no pool. Each question may take as long as a login may.
        """
        self._question_engine = engine
        sa.event.listen(engine, "do_connect", self._connect)

    def watch(self, engine: sa.Engine) -> None:
        def on_checkout_or_checkin(_connection: object, record: Any, *_: object) -> None:
            if watched := record.info.get(_INFO_KEY):
                watched.is_open, watched.waiting_since = True, None

        def after_statement(connection: sa.Connection, *arguments: Any) -> None:
            *_, context, _is_executemany = arguments
            # The rows of a streamed result are read later.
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
        late = {}
        for watched in connections:
            if (since := watched.waiting_since) is None or self._now - since < _ASK_AFTER_SECONDS:
                continue
            if watched.has_unread_data():
                watched.last_sign_of_life = self._now
            self._close_if_silent(watched, max(since, watched.last_sign_of_life))
            if watched.is_open and watched.session and watched.waiting_since is not None:
                late[watched.session] = watched
        if late and (self._question is None or self._question.done()):
            self._question = run_in_thread(lambda: self._ask_about(late))

    def _close_if_silent(self, watched: WatchedConnection, silent_since: float) -> None:
        seconds = self._now - silent_since
        # The server must have reported the session as idle recently. At the time of an earlier report, the statement
        # may still have been on its way to the server.
        is_answered = watched.last_found_idle >= silent_since + _SILENT_SECONDS - _ASK_AFTER_SECONDS
        if not watched.is_open:
            if seconds > watched.connect_seconds:
                watched.waiting_since = None
                watched.shut_down()
        elif seconds > (_SILENT_SECONDS if is_answered else UNREACHABLE_SECONDS):
            watched.waiting_since = None
            self.times_given_up += not is_answered
            self._on_silence()
            if watched.shut_down():
                cause = "the server is not running its statement" if is_answered else "new ones do not work either"
                message = "Closed a connection to the database %s that was silent for %d s; %s"
                LOG.warning(message, self._location, seconds, cause)

    def _ask_about(self, late: dict[str, WatchedConnection]) -> None:
        asked_at = self._now
        with suppress(DBAPIError):
            is_busy = self._read_busy(late)
            for name, watched in late.items():
                if is_busy.get(name):
                    watched.last_sign_of_life = self._now
                else:
                    watched.last_found_idle = asked_at

    def _read_busy(self, names: Collection[str]) -> dict[str, bool]:
        found: dict[str, bool] = {}
        # The connections stay open together, so that a balancer that picks the least used server moves on.
        with ExitStack() as stack:
            for _ in range(_CONNECTIONS_PER_QUESTION):
                connection = stack.enter_context(self._question_engine.connect())
                found |= server_sessions.read_busy(connection, names)
                server_sessions.end_frozen_blockers(connection, names)
                if len(found) == len(names):
                    break
        return found
