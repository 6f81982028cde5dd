"""Times commands on large input, at two sizes and beyond each limit, on SQLite with caps on memory and CPU time.

Name the parts to run, or none for all of them:
  within   files at a limit, and at a tenth of it; the times exclude the command's start-up
  beyond   files that must be refused
  wide     the CPU time to decide the widest request that each list or map allows, on 10,000 hosts
  broker   calls that are larger than the 16 MiB that the broker accepts

The exit status is 1 if any command has an unexpected result.
"""

import contextlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.common import timing
from harness.deployments import COMMAND, Deployment, host, request
from shardsched.model import limits

MAX_BYTES, MAX_SECONDS = 2 * 2**30, 300
LARGE_HOSTS = "name,VCPU\n" + "".join(f"h{number},1000\n" for number in range(100))


def as_csv(count):
    return "name,VCPU,MEMORY_MB,label:rack\n" + "".join(f"h{n},64,262144,r{n // 40}\n" for n in range(count))


def as_yaml(count):
    return "hosts:\n" + "".join(
        f"  - name: h{n}\n    resources: {{VCPU: 64, MEMORY_MB: 262144}}\n" for n in range(count)
    )


def one_request(count):
    return json.dumps(request(*(f"vm-{number}" for number in range(count))))


def many_requests(count):
    return "".join(json.dumps(request(f"vm-{number}")) + "\n" for number in range(count))


def alias_bomb(padding):
    levels = [f"      l{level}: &l{level} [{', '.join([f'*l{level - 1}'] * 9)}]" for level in range(1, 9)]
    first_host = ["hosts:", "  - name: a", "    resources: {VCPU: 1}", "    attributes:"]
    return "\n".join([*first_host, f"      {padding}", "      l0: &l0 x", *levels])


def numbered(pattern, count):
    return [pattern.format(number) for number in range(count)]


def absent_labels(count, start=0):
    return ",".join(f"!k{start + number}" for number in range(count))


def excluded_racks(start):
    return f"rack notin ({','.join(str(start + number) for number in range(650))})"


WITHIN_LIMITS = {
    "hosts in CSV": ("inventory load", as_csv, 200_000),
    "hosts in JSON": ("inventory load", lambda n: json.dumps({"hosts": [host(f"h{it}") for it in range(n)]}), 200_000),
    "hosts in YAML": ("inventory load", as_yaml, 50_000),
    "instances in a request": ("schedule", one_request, 10_000),
    "requests in a file": ("schedule", many_requests, 20_000),
}
BEYOND_LIMITS = {
    "200,001 hosts": ("inventory load", lambda: as_csv(200_001), "200,000"),
    "10,001 instances": ("schedule", lambda: one_request(10_001), "10,000"),
    "a name of 256 characters": ("schedule", lambda: json.dumps(request("x" * 256)), "255"),
    "a file of 257 MB": ("schedule", lambda: " " * (257 * 2**20), "256"),
    "100,000 levels of nesting": ("schedule", lambda: "[" * 100_000, "32"),
    "15 MB of {} lines": ("schedule", lambda: "{}\n" * 5_000_000, "missing"),
    "a 20 MB JSON list": ("schedule", lambda: f"[{'{},' * 7_000_000}{{}}]", "missing"),
    "a 20 MB YAML list": ("schedule", lambda: "- a\n" * 5_000_000, "expected a map"),
    "a 20 MB YAML list in brackets": ("schedule", lambda: f"[{'a,' * 10_000_000}]", "expected a map"),
    "a 20 MB YAML list as an inventory": ("inventory load", lambda: "- a\n" * 5_000_000, "got a list"),
    "a 20 MB YAML list of hosts": ("inventory load", lambda: "hosts:\n" + "- a\n" * 5_000_000, "200,000"),
    "a 20 MB YAML list of instances": ("schedule", lambda: "instances:\n" + "- a\n" * 5_000_000, "400,000"),
    "20 million empty hosts in JSON": ("inventory load", lambda: f'{{"hosts":[{"{}," * 20_000_000}{{}}]}}', "200,000"),
    "20 million rows of CSV": ("inventory load", lambda: "name,VCPU\n" + "a,1\n" * 20_000_000, "200,000"),
    "aliases and a 1.3 MB comment": ("inventory load", lambda: alias_bomb(f"# {'x' * 1_300_000}"), "aliases"),
    "aliases and a 600 kB list": ("inventory load", lambda: alias_bomb(f"a: [{'x,' * 300_000}]"), "aliases"),
}
WIDE_HOSTS = 10_000
WIDE_FILTERS = "ComputeCapabilitiesFilter, AggregateInstanceExtraSpecsFilter, ImagePropertiesFilter"
RULES = limits.RULES_PER_FIELD
WIDE_REQUESTS = {
    "an ordinary request": {},
    "20,000 resource classes": {"resources": dict.fromkeys(numbered("C{}", 20_000), 1)},
    "1,000 resource classes": {"resources": dict.fromkeys(numbered("C{}", 1000), 1)},
    "1,000 classes, 999 of amount 0": {"resources": dict.fromkeys(numbered("C{}", 999), 0) | {"VCPU": 1}},
    "100,000 excluded hosts": {"exclude": numbered("x{}", 100_000)},
    "100,000 required traits": {"traits": {"required": numbered("T{}", 100_000)}},
    "100,000 forbidden traits": {"traits": {"forbidden": numbered("T{}", 100_000)}},
    "70,000 extra specs": {"flavor": {"extra_specs": dict.fromkeys(numbered("k{}", 70_000), "v")}},
    "an extra spec of 70,000 choices": {"flavor": {"extra_specs": {"name": " ".join(numbered("<or> x{}", 70_000))}}},
    "an extra spec's path of 1 MB": {"flavor": {"extra_specs": {"capabilities" + ":a" * 500_000: "v"}}},
    "70,000 image properties": {"image": {"properties": dict.fromkeys(numbered("k{}", 70_000), "v")}},
    "70,000 hints": {"hints": dict.fromkeys(numbered("k{}", 70_000), "v")},
    "100 images": {"images": numbered("image-{}", limits.IMAGES_PER_REQUEST)},
    "64 labels": {"labels": dict.fromkeys(numbered("k{}", RULES), "v")},
    "64 tolerations": {"tolerations": numbered("k{}", RULES)},
    "a selector of 256 requirements": {"host_selector": f"{absent_labels(255)},missing"},
    "64 selectors of 4 requirements": {"host_selector": [f"{absent_labels(3, n)},missing" for n in range(RULES)]},
    "64 preferences of 650 values": {"host_preferences": [{"selector": excluded_racks(n)} for n in range(RULES)]},
    "64 anti-affinity rules": {"anti_affinity": [{"selector": f"app=a{n}", "over": f"k{n}"} for n in range(RULES)]},
    "64 spread rules": {"spread": [{"selector": f"app=a{n}", "over": "name"} for n in range(RULES)]},
}


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_SECONDS, MAX_SECONDS))


def run(command, text, *, status=0, cause=""):
    """Run a command on a new ledger, and return its seconds and peak megabytes."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("conf").write_text(f"[database]\nconnection = sqlite:///{folder}/ledger.db\n")
        Path("input").write_text(text)
        del text  # A forked process's peak memory starts at its parent's current memory.
        base = [*COMMAND, "--config-file", "conf"]
        subprocess.run([*base, "inventory", "load", "-"], input=LARGE_HOSTS.encode(), capture_output=True, check=True)
        started, streams = time.monotonic(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        with subprocess.Popen([*base, *command.split(), "-f", "json", "input"], preexec_fn=cap, **streams) as process:  # noqa: PLW1509
            stderr = process.stderr.read().decode()
            _, ended, used = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(ended) != status or cause not in stderr:
        sys.exit(f"{command} ended with {ended}: {stderr[-2000:]}")
    return time.monotonic() - started, used.ru_maxrss / 1024


def within():
    start = {"inventory load": run("inventory load", as_csv(1))[0], "schedule": run("schedule", one_request(1))[0]}
    for name, (command, make, count) in WITHIN_LIMITS.items():
        (small, _), (large, megabytes) = (run(command, make(size)) for size in (count // 10, count))
        small, large = small - start[command], large - start[command]
        print(f"{count:>8,} {name:24} {large:5.1f} s, {megabytes:4.0f} MB; a tenth {small:.1f} s", flush=True)


def beyond():
    for name, (command, make, cause) in BEYOND_LIMITS.items():
        seconds, megabytes = run(command, make(), status=2, cause=cause)
        print(f"{name:34} refused in {seconds:4.1f} s with its start, {megabytes:4.0f} MB", flush=True)


def wide():
    config = f"[filter_scheduler]\nenabled_filters = {WIDE_FILTERS}\n"
    labels = ({"name": f"h{n}", "rack": f"r{n // 40}"} for n in range(WIDE_HOSTS))
    with (
        tempfile.TemporaryDirectory() as folder,
        Deployment(Path(folder), f"sqlite:///{folder}/ledger.db", config=config) as cloud,
    ):
        cloud.client.report({"hosts": [host(each["name"], labels=each) for each in labels]})
        cloud.client.schedule(request("first"))
        for name, fields in WIDE_REQUESTS.items():
            started = time.process_time()
            decision = cloud.client.schedule(request(name) | fields)
            seconds = time.process_time() - started
            print(f"{name:34} {seconds:6.3f} s, {getattr(decision, 'error', 'placed')}", flush=True)


def broker():
    def timed(name, call):
        started = time.monotonic()
        count = call()
        print(f"{name:34} {time.monotonic() - started:5.1f} s for {count:,}", flush=True)

    def schedule_many(count, size):
        requests = [request(f"{size}-{number}", hints={"notes": "x" * size}) for number in range(count)]
        return sum(len(decision.placements) for decision in cloud.client.schedule_many(requests))

    hosts = [host(name, labels={"rack": "r1", "name": name}) for name in numbered("compute-{:06}", limits.HOSTS)]
    with timing.deployment() as cloud:
        _, worker = cloud.start_all(default=1)
        cloud.client.report({"hosts": hosts[:1000]})
        timed("requests of 0.9 MB", lambda: schedule_many(60, 900_000))
        timed("requests of 18 kB", lambda: schedule_many(1000, 18_000))
        worker.terminate()
        timed("hosts in one report", lambda: cloud.client.report({"hosts": hosts}).hosts)


def main():
    parts = {part.__name__: part for part in (within, beyond, wide, broker)}
    if unknown := set(sys.argv[1:]) - parts.keys():
        sys.exit(f"no part is named {min(unknown)}\n\n{__doc__}")
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
