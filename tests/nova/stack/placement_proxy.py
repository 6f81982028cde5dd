"""An HTTP proxy in front of Placement, through which a test observes the scheduler's calls and injects failures."""

import http.client
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class PlacementProxy(ThreadingHTTPServer):
    """The proxy.

    `calls` lists (method, path, body), except for readiness checks. `on_write(body, forward)` returns a POST's
    response, or None to disconnect. While `is_down` is set, every call is disconnected.
    """

    def __init__(self, placement_url):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = urlsplit(placement_url).netloc
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.calls, self.is_down = [], False
        self.on_write = lambda _body, forward: forward()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def proxy(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.loads(data) if data else None
        if self.server.is_down:
            return
        if self.path != "/resource_classes/VCPU":
            self.server.calls.append((self.command, self.path, body))

        def forward():
            connection = http.client.HTTPConnection(self.server.upstream, timeout=120)
            try:
                connection.request(self.command, self.path, data, dict(self.headers))
                response = connection.getresponse()
                return response.status, response.read()
            finally:
                connection.close()

        if answer := self.server.on_write(body, forward) if self.command == "POST" else forward():
            self.send_response(answer[0])
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(answer[1])))
            self.end_headers()
            self.wfile.write(answer[1])

    do_GET = do_POST = proxy  # noqa: N815

    def log_message(self, *arguments):
        pass
