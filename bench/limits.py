"""Times commands on large input, at two sizes and beyond each limit, on SQLite with caps on memory and CPU time.

Times exclude the command's start-up. The exit status is 1 if any command has an unexpected result.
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

import timing  # noqa: F401

from harness.deployments import COMMAND, host, request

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
}


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_SECONDS, MAX_SECONDS))


def run(command, text, *, status=0, cause=""):
    """Run a command on a new ledger, and return its seconds and peak megabytes."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("conf").write_text(f"[database]\nconnection = sqlite:///{folder}/ledger.db\n")
        Path("input").write_text(text)
        base = [*COMMAND, "--config-file", "conf"]
        subprocess.run([*base, "inventory", "load", "-"], input=LARGE_HOSTS.encode(), capture_output=True, check=True)
        started, streams = time.monotonic(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        with subprocess.Popen([*base, *command.split(), "-f", "json", "input"], preexec_fn=cap, **streams) as process:  # noqa: PLW1509
            stderr = process.stderr.read().decode()
            _, ended, used = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(ended) != status or cause not in stderr:
        sys.exit(f"{command} ended with {ended}: {stderr[-2000:]}")
    return time.monotonic() - started, used.ru_maxrss / 1024


def main():
    start = {"inventory load": run("inventory load", as_csv(1))[0], "schedule": run("schedule", one_request(1))[0]}
    for name, (command, make, count) in WITHIN_LIMITS.items():
        (small, _), (large, megabytes) = (run(command, make(size)) for size in (count // 10, count))
        small, large = small - start[command], large - start[command]
        print(f"{count:>8,} {name:24} {large:5.1f} s, {megabytes:4.0f} MB; a tenth {small:.1f} s", flush=True)
    for name, (command, make, cause) in BEYOND_LIMITS.items():
        print(
            f"{name:33} refused in {run(command, make(), status=2, cause=cause)[0]:.1f} s, with its start", flush=True
        )


if __name__ == "__main__":
    main()
