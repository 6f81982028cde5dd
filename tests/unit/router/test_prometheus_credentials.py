"""The credentials in `prometheus_url` reach the server in a header, and never appear in an error."""

import base64
import threading
import traceback
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from shardsched.model.text.urls import validate_http_url
from shardsched.router.load.prometheus import QueryFailed, query


@pytest.mark.parametrize(
    ("written", "password"),
    [("se\\cret", "se\\cret"), ("se@c[r]et", "se@c[r]et"), ("s%2Fe%23c", "s/e#c"), ("sécr€t", "sécr€t")],
)
def test_a_password_is_sent_whole_and_a_refusal_does_not_quote_it(written, password):
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            received.append((self.path, self.headers["Authorization"]))
            self.send_error(401)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = validate_http_url(f"http://user:{written}@127.0.0.1:{server.server_port}/prefix/")
        with pytest.raises(QueryFailed, match="HTTP 401") as raised:
            query(url, None, "up", "nodename")
    assert received == [("/prefix/api/v1/query", f"Basic {base64.b64encode(f'user:{password}'.encode()).decode()}")]
    assert written not in "".join(traceback.format_exception(raised.value))
