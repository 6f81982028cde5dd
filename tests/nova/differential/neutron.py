"""A stub of the Neutron calls that routed networks and remote-managed ports need."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from differential.fleets import SEGMENTS
from stack.fleet import uuid_of

ROUTED_NETWORK, FLAT_NETWORK, ADDRESSED_PORT, BARE_PORT = map(uuid_of, ("routed", "flat", "addressed", "bare"))
REMOTE_PORT = uuid_of("remote")

_SUBNETS = {f"of-{name}": {"network_id": ROUTED_NETWORK, "segment_id": uuid_of(name)} for name in SEGMENTS}
_SUBNETS["flat"] = {"network_id": FLAT_NETWORK, "segment_id": None}
_ADDRESSES = {ADDRESSED_PORT: [{"subnet_id": f"of-{SEGMENTS[0]}"}], BARE_PORT: [], REMOTE_PORT: []}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        match url.path.strip("/").split("/")[1:]:
            case ["ports", port]:
                document = {"port": {"network_id": ROUTED_NETWORK, "fixed_ips": _ADDRESSES[port]}}
                document["port"]["binding:vnic_type"] = "remote-managed" if port == REMOTE_PORT else "normal"
            case ["subnets", subnet]:
                document = {"subnet": _SUBNETS[subnet]}
            case ["subnets"]:
                [network] = parse_qs(url.query)["network_id"]
                document = {"subnets": [subnet for subnet in _SUBNETS.values() if subnet["network_id"] == network]}
            case _:
                document = {"extensions": [{"alias": "segment"}]}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    """Run the stub, and yield its URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
