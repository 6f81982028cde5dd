"""A stand-in for node_exporter and the libvirt exporter, which a real Prometheus can scrape."""

import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from shardsched.model.hosts.load import HostLoadSettings

# These are the default queries with a shorter range, because `rate()` is too low until its range is full of samples.
QUERIES = {
    name: getattr(HostLoadSettings, name).replace("[3m]", "[3s]") for name in ("host_cpu_query", "instance_cpu_query")
}
MB = 2**20
_CPUS = 4  # The busy time is divided among this many series.


class ComputeNode:
    """Exports one host under the two exporters' metric names. `instances` has each one's busy CPUs and resident MB."""

    def __init__(self, nodename, instances=None, *, free_huge_mb=0):
        self.nodename, self.instances, self.free_huge_mb = nodename, instances or {}, free_huge_mb
        # Prometheus does not extrapolate a counter below zero, so a counter that began there would give a low rate.
        self._busy_seconds, self._last_stamp = 1e6, int(time.time() * 1000)
        node = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(200)
                self.send_header("Content-Type", "text/plain; version=0.0.4")
                self.end_headers()
                self.wfile.write("".join(f"{line}\n" for line in node._lines()).encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def _lines(self):
        now = time.time()
        busy, used_mb = (sum(each[index] for each in self.instances.values()) for index in (0, 1))
        yield f'node_uname_info{{nodename="{self.nodename}",sysname="Linux"}} 1'
        # Each counter has its own timestamp, so that its rate is exact however late the scrape is.
        stamp = int(now * 1000)
        # The busy time is added up, so that the counters do not jump when a test changes `instances`.
        self._busy_seconds += busy * (stamp - self._last_stamp) / 1000
        self._last_stamp, per_cpu = stamp, self._busy_seconds / _CPUS
        for cpu in range(_CPUS):
            for mode, seconds in (("user", 0.75 * per_cpu), ("system", 0.25 * per_cpu), ("idle", stamp / 1000)):
                yield f'node_cpu_seconds_total{{cpu="{cpu}",mode="{mode}"}} {seconds} {stamp}'
        yield f"node_memory_MemTotal_bytes {2**20 * MB}"
        yield f"node_memory_MemAvailable_bytes {(2**20 - used_mb - self.free_huge_mb) * MB}"
        if self.free_huge_mb:
            yield f"node_memory_HugePages_Free {self.free_huge_mb // 2}"
            yield f"node_memory_Hugepagesize_bytes {2 * MB}"
        for number, (name, (cpus, memory_mb)) in enumerate(self.instances.items()):
            domain = f'domain="instance-{number:08x}"'
            yield f'libvirt_domain_openstack_info{{{domain},instance_id="{name}",instance_name="a server"}} 1'
            yield f"libvirt_domain_info_cpu_time_seconds_total{{{domain}}} {cpus * stamp / 1000} {stamp}"
            yield f"libvirt_domain_memory_stats_rss_bytes{{{domain}}} {memory_mb * MB}"
