"""Stubs of the Glance and Neutron calls that servers without networks need."""

import json
import threading
import uuid
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from stack.fleet import PROJECT

_IMAGE = {
    "id": None,
    "name": "image",
    "owner": PROJECT,
    "status": "active",
    "visibility": "public",
    "container_format": "bare",
    "disk_format": "raw",
    "size": 4096,
    "checksum": None,
    "min_disk": 0,
    "min_ram": 0,
    "tags": [],
    "created_at": "2025-01-01T00:00:00Z",
    "updated_at": "2025-01-01T00:00:00Z",
}
# Nova treats every field that the schema does not list as an image property.
_SCHEMA = {"name": "image", "properties": {name: {} for name in _IMAGE}, "additionalProperties": {"type": "string"}}


class Stubs(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.images = {}
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def add_image(self, **fields):
        image = _IMAGE | fields | {"id": str(uuid.uuid4())}
        self.images[image["id"]] = image
        return image

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        images = self.server.images
        match [self.command, *urlsplit(self.path).path.strip("/").split("/")]:
            case ["GET", "v2", "schemas", "image"]:
                self._reply(HTTPStatus.OK, _SCHEMA)
            case ["GET", "v2", "images", image] if image in images:
                self._reply(HTTPStatus.OK, images[image])
            case ["POST", "v2", "images"]:  # Shelving a server uploads a snapshot.
                self._reply(HTTPStatus.CREATED, self.server.add_image(**json.loads(body)))
            case ["DELETE", "v2", "images", image] if images.pop(image, None):
                self._reply(HTTPStatus.NO_CONTENT)
            case ["GET", "v2.0", collection]:
                self._reply(HTTPStatus.OK, {collection.replace("-", "_"): []})
            case _:
                self._reply(HTTPStatus.NOT_FOUND, {})

    do_GET = do_POST = do_DELETE = _serve  # noqa: N815

    def _reply(self, status, document=None):
        body = b"" if document is None else json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
