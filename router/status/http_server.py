"""The HTTP server."""

import logging
import socket
import socketserver
import threading
from collections.abc import Callable, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

from shardsched.model.errors import InvalidInput
from shardsched.router.status import page, prometheus
from shardsched.router.status.collector import StatusCollector
from shardsched.router.status.metrics import RouterMetrics

LOG = logging.getLogger(__name__)

_MOST_CONNECTIONS = 64


class _Reply(NamedTuple):
    body: bytes
    kind: str = "text/plain; charset=utf-8"
    status: HTTPStatus = HTTPStatus.OK


class Listener:
    """Serves from when it is made until `close`. Raises InvalidInput if it cannot have the address."""

    def __init__(self, address: tuple[str, int], observer: StatusCollector, metrics: RouterMetrics) -> None:
        self._server = _bind(address)
        self._server.pages = {
            "/": lambda: _Reply(page.render(observer), "text/html; charset=utf-8"),
            "/metrics": lambda: _Reply(prometheus.render(observer, metrics), prometheus.CONTENT_TYPE),
            "/healthz": lambda: _health(observer),
        }
        threading.Thread(target=self._server.serve_forever, args=(0.1,), daemon=True).start()
        host = f"[{address[0]}]" if ":" in address[0] else address[0]
        LOG.info("The status page is at http://%s:%d/", host, self._server.socket.getsockname()[1])

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


def check_address(address: tuple[str, int]) -> None:
    """For a parent process, so that it stops at once rather than restart a child that cannot listen."""
    _bind(address).server_close()


def _health(observer: StatusCollector) -> _Reply:
    if troubles := observer.health().troubles:
        return _Reply("".join(f"{trouble}\n" for trouble in troubles).encode(), status=HTTPStatus.SERVICE_UNAVAILABLE)
    return _Reply(b"ok\n")


class _Server(socketserver.ThreadingTCPServer):
    """Not http.server's, which looks its own name up in DNS as it binds."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = _MOST_CONNECTIONS
    pages: Mapping[str, Callable[[], _Reply]]

    def __init__(self, family: socket.AddressFamily, address: Any) -> None:
        self.address_family = family
        self._room = threading.BoundedSemaphore(_MOST_CONNECTIONS)
        super().__init__(address, _Handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._room.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        except OSError as error:
            LOG.debug("A visitor left: %s", error)
        finally:
            self._room.release()


def _bind(address: tuple[str, int]) -> _Server:
    try:
        family, *_, resolved = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        return _Server(family, resolved)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise InvalidInput(f"[status] listen: cannot listen on {address[0]} port {address[1]}: {cause}") from None


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 5

    def do_GET(self) -> None:
        render = self.server.pages.get(self.path.partition("?")[0])
        try:
            reply = (
                render() if render else _Reply(b"There are /, /metrics and /healthz.\n", status=HTTPStatus.NOT_FOUND)
            )
        except Exception:
            LOG.exception("Cannot show %r", self.path)
            reply = _Reply(b"It failed; see the router's log.\n", status=HTTPStatus.INTERNAL_SERVER_ERROR)
        self._send(reply)

    def _refuse(self) -> None:
        self._send(_Reply(b"This listener is read-only.\n", status=HTTPStatus.METHOD_NOT_ALLOWED))

    do_HEAD = do_GET  # noqa: N815
    do_POST = do_PUT = do_PATCH = do_DELETE = _refuse  # noqa: N815

    def version_string(self) -> str:
        return "shardsched"

    def log_message(self, format: str, *args: Any) -> None:  # noqa: A002
        LOG.debug("%s: %r", self.client_address[0], format % args)

    def _send(self, reply: _Reply) -> None:
        self.send_response(reply.status)
        for name, value in (
            ("Content-Type", reply.kind),
            ("Content-Length", str(len(reply.body))),
            ("Content-Security-Policy", page.POLICY),
            ("X-Content-Type-Options", "nosniff"),
            ("Cache-Control", "no-store"),
            ("Allow", "GET, HEAD"),
        ):
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)
