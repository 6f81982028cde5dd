"""Measures the rate of plain boots with measured load on and off, on RabbitMQ and MariaDB, in alternating rounds.

With load on, LoadFilter and LoadWeigher are enabled, and the router reads every host and instance from a stand-in for
Prometheus. It does so once in each round, so rounds shorter than the default interval of 60 s overstate that cost.
"""

import argparse
import json
import random
import signal
import statistics
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

from bench.common import timing
from bench.common.workload import fleet, requests, require_placed
from harness.deployments import wait_until

ON = """
[filter_scheduler]
enabled_filters = ComputeFilter, LoadFilter
weight_classes = all_weighers, LoadWeigher
[load]
prometheus_url = http://127.0.0.1:{port}
interval = {seconds}
warm_up = 0
"""
OFF = "[filter_scheduler]\nenabled_filters = ComputeFilter\n"


def serve_samples(hosts, instances):
    """Start a server that answers the four default queries. The answers are encoded beforehand."""
    rng = random.Random(0)

    def answer(label, names, most):
        result = [{"metric": {label: name}, "value": [0, str(rng.uniform(0, most))]} for name in names]
        return json.dumps({"status": "success", "data": {"resultType": "vector", "result": result}}).encode()

    answers = {
        b"node_cpu": answer("nodename", hosts, 50),
        b"node_memory": answer("nodename", hosts, 2**37),
        b"cpu_time": answer("instance_id", instances, 1),
        b"rss_bytes": answer("instance_id", instances, 2**31),
    }

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            query = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(next(body for metric, body in answers.items() if metric in query))

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port


def reconfigure(cloud, config):
    cloud.configure(config)
    for process in cloud.processes:
        reloads = process.log.read_text().count("Reloaded")
        process.send_signal(signal.SIGHUP)
        wait_until(lambda it=process, before=reloads: it.log.read_text().count("Reloaded") > before, "a reload")


def boots_per_second(client, seconds):
    started, count = time.monotonic(), 0
    while time.monotonic() < started + seconds:
        timing.calls_per_second(lambda it: require_placed([client.call({}, "schedule", request=it)]), requests(500))
        count += 500
    return count / (time.monotonic() - started)


def measure_round(cloud, client, on, args):
    reconfigure(cloud, OFF)
    # A worker that has once had a load plugin keeps reading fresh samples, and the baseline must not pay for that.
    cloud.ledger.loads.forget_all()
    off_rate = boots_per_second(client, args.seconds)
    reconfigure(cloud, on)
    wait_until(lambda: cloud.ledger.loads.coverage()["default"].fresh == args.hosts, "the first samples", 300)
    return {"off": off_rate, "on": boots_per_second(client, args.seconds)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000)
    parser.add_argument("--instances", type=int, default=20_000, help="placed before the first round")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=60, help="the length of each half of a round")
    args = parser.parse_args()
    with timing.deployment(OFF) as cloud:
        cloud.start_all(default=1)
        client, hosts = timing.bare_client(cloud.transport_url), list(fleet(args.hosts))
        cloud.client.report({"hosts": hosts})
        for _ in range(args.instances // 1000):
            require_placed(client.call({}, "schedule_many", requests=requests(1000)))
        port = serve_samples([host["name"] for host in hosts], list(cloud.placed()))
        on = ON.format(port=port, seconds=args.seconds)
        rounds = [measure_round(cloud, client, on, args) for _ in range(args.rounds)]
        ratios = [each["on"] / each["off"] for each in rounds]
        print(f"{args.hosts:,} hosts, {args.instances:,} instances at first, {timing.describe_machine()}")
        for name in ("off", "on"):
            print(f"Load {name}: {statistics.median(each[name] for each in rounds):,.0f} boots a second")
        verdict = "met" if statistics.median(ratios) >= 0.9 else "MISSED"
        print(f"On against off: {timing.format_ratios(ratios)}, target at least 0.9: {verdict}")


if __name__ == "__main__":
    main()
