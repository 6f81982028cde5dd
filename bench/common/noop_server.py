"""The benchmarks' baseline: an oslo.messaging server that does nothing. It exits when its standard input closes."""

import os
import sys

import oslo_messaging

from bench.common.timing import bare_transport


class Endpoint:
    def nothing(self, _context, request):
        return {"host": "h"}


if __name__ == "__main__":
    target = oslo_messaging.Target(exchange="nova", topic="noop", server="only")
    oslo_messaging.get_rpc_server(bare_transport(sys.argv[1]), target, [Endpoint()]).start()
    print("up", flush=True)
    sys.stdin.read()
    os._exit(0)
