"""Opens database connections and keeps access to their sockets, so that the watchdog thread can end a hung wait."""

import os
import select
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import sqlalchemy as sa

from shardsched.db.sql import dialects, server_sessions

# MySQL's client error for a server that cannot be reached.
_CANNOT_CONNECT = 2003


class WatchedConnection:
    """One connection's socket and session. Times are on the watchdog's clock."""

    def __init__(self, descriptor: int, connect_seconds: float) -> None:
        self._descriptor, self._identity = descriptor, os.fstat(descriptor)
        self.connect_seconds = connect_seconds
        self.session: str | None = None  # The name under which the server lists the session.
        self.is_logged_in = False  # True once the login and the session's settings are complete.
        self.clock: Callable[[], float]  # The watchdog sets this.
        self.waiting_since: float | None = None
        self.last_sign_of_life = 0.0  # When data last arrived, or the server last reported the session as busy.
        self.last_found_idle = 0.0  # When the server last reported the session as idle or did not know it.

    def has_unread_data(self) -> bool:
        with suppress(OSError), self._duplicate_socket() as sock:
            poll = select.poll()
            poll.register(sock, select.POLLIN)
            return bool(poll.poll(0))
        return False

    def shut_down(self) -> bool:
        """Make the driver's read or write fail, as if the server had closed the connection. Return True on success."""
        with suppress(OSError), self._duplicate_socket() as sock:
            sock.shutdown(socket.SHUT_RDWR)
            return True
        return False

    @contextmanager
    def _duplicate_socket(self) -> Iterator[socket.socket]:
        # The driver may have closed the descriptor, whose number may then belong to another file.
        duplicate = os.dup(self._descriptor)
        if not os.path.samestat(os.fstat(duplicate), self._identity):
            os.close(duplicate)
            raise ConnectionError
        with socket.socket(fileno=duplicate) as sock:
            yield sock


def connect(
    dialect: sa.Dialect, arguments: list[Any], options: dict[str, Any], watch: Callable[[WatchedConnection], None]
) -> Any:
    """Open and return a new driver connection.

    `watch` hands the connection to the watchdog. It is called before any wait that the driver itself cannot time out.
    A MySQL connection is watched only if it uses PyMySQL over TCP.
    """
    connect_seconds = max(float(options.get("connect_timeout", 0)), dialects.CONNECT_SECONDS)
    if dialect.name == "postgresql":
        name = server_sessions.new_postgresql_name(options.get("application_name"))
        connection: Any = dialect.connect(*arguments, **options | {"application_name": name})
        watched = WatchedConnection(connection.fileno(), connect_seconds)
        watched.session = name
        watch(watched)
        return connection
    if dialect.driver != "pymysql":
        # The other MySQL drivers cannot be given an open socket, so their connections cannot be watched.
        return dialect.connect(*arguments, **options)
    connection = _unopened_pymysql(dialect, arguments, options)
    if connection.unix_socket:
        # PyMySQL cannot log in to MySQL 8 on a Unix socket that it did not open itself.
        connection.connect()
        return connection
    sock = _open_socket(dialect, connection)
    watch(watched := WatchedConnection(sock.fileno(), connect_seconds))
    connection.connect(sock)
    watched.session = server_sessions.read_mysql_name(connection)
    return connection


def _unopened_pymysql(dialect: sa.Dialect, arguments: list[Any], options: dict[str, Any]) -> Any:
    if not dialects.is_known_pymysql(dialect):
        return dialect.connect(*arguments, **options, defer_connect=True)
    from shardsched.db.sql.mysql_tls import SharedContextConnection

    return SharedContextConnection(*arguments, **options, defer_connect=True)


def _open_socket(dialect: sa.Dialect, connection: Any) -> socket.socket:
    source = (connection.bind_address, 0) if connection.bind_address else None
    try:
        sock = socket.create_connection((connection.host, connection.port), connection.connect_timeout, source)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    except OSError as error:
        message = f"Can't connect to MySQL server on {connection.host!r} ({error})"
        raise dialect.loaded_dbapi.OperationalError(_CANNOT_CONNECT, message) from None
    return sock
