"""The HTTP server for health, metrics and the status page."""

import logging
import socket
import socketserver
import threading
from collections.abc import Callable, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from shardsched.concurrency.threads import start_daemon_thread
from shardsched.model.errors import InvalidInput
from shardsched.router.status import page, prometheus
from shardsched.router.status.collector import StatusCollector
from shardsched.router.status.metrics import RouterMetrics

LOG = logging.getLogger(__name__)

_MAX_CONNECTIONS = 64


class _Reply(NamedTuple):
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    status: HTTPStatus = HTTPStatus.OK


def _not_found(_query: Mapping[str, str]) -> _Reply:
    return _Reply(b"No such page. The pages are /, /metrics, /healthz and /readyz.\n", status=HTTPStatus.NOT_FOUND)


class Listener:
    """The running HTTP server, which serves until `close`. Raises InvalidInput if it cannot bind the address."""

    def __init__(self, address: tuple[str, int], collector: StatusCollector, metrics: RouterMetrics) -> None:
        self._server = _bind(address)
        self._server.pages = {
            "/": lambda query: _Reply(page.render(collector, query.get("id", "").strip()), "text/html; charset=utf-8"),
            "/metrics": lambda _: _Reply(prometheus.render(collector, metrics), prometheus.CONTENT_TYPE),
            "/healthz": lambda _: _ok_or_errors(collector.health().errors),
            "/readyz": lambda _: _readiness(collector),
        }
        start_daemon_thread(self._server.serve_forever, 0.1)
        host = f"[{address[0]}]" if ":" in address[0] else address[0]
        LOG.info("The status page is at http://%s:%d/", host, self._server.socket.getsockname()[1])

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


def check_address(address: tuple[str, int]) -> None:
    """Raise InvalidInput if the address cannot be bound.

    The supervisor checks this before it starts a router. Otherwise it would keep restarting a router that cannot bind.
    """
    _bind(address).server_close()


def _readiness(collector: StatusCollector) -> _Reply:
    if errors := collector.readiness_errors():
        return _ok_or_errors(errors)
    return _Reply("".join(f"ok, but {note}\n" for note in collector.readiness_notes()).encode() or b"ok\n")


def _ok_or_errors(errors: list[str]) -> _Reply:
    if errors:
        return _Reply("".join(f"{error}\n" for error in errors).encode(), status=HTTPStatus.SERVICE_UNAVAILABLE)
    return _Reply(b"ok\n")


class _Server(socketserver.ThreadingTCPServer):
    """Used instead of `http.server.ThreadingHTTPServer`, because that class makes a DNS lookup when it binds."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = _MAX_CONNECTIONS
    pages: Mapping[str, Callable[[Mapping[str, str]], _Reply]]

    def __init__(self, family: socket.AddressFamily, address: Any) -> None:
        self.address_family = family
        self._connection_slots = threading.BoundedSemaphore(_MAX_CONNECTIONS)
        super().__init__(address, _Handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Return False if too many connections are open. `socketserver` then closes this one."""
        return self._connection_slots.acquire(blocking=False)

    def process_request(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request(request, client_address)
        except Exception:
            # The thread did not start, so `finish_request` will not release the slot.
            self._connection_slots.release()
            raise

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        except OSError as error:
            LOG.debug("An HTTP client disconnected: %s", error)
        finally:
            self._connection_slots.release()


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
        path, _, query = self.path.partition("?")
        try:
            reply = self.server.pages.get(path, _not_found)(dict(parse_qsl(query)))
        except Exception:
            LOG.exception("Cannot show %r", self.path)
            reply = _Reply(b"The request failed; see the router's log.\n", status=HTTPStatus.INTERNAL_SERVER_ERROR)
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
        self.send_header("Content-Type", reply.content_type)
        self.send_header("Content-Length", str(len(reply.body)))
        self.send_header("Content-Security-Policy", page.CONTENT_SECURITY_POLICY)
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cache-Control", "no-store")
        self.send_header("Allow", "GET, HEAD")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)
