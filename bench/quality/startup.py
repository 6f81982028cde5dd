"""Compares start-up times under each image weigher, using `shardsched simulate` on a synthetic fleet and trace.

The fleet has 40 hosts with 100 Mbit/s links and 20 with 1,000 Mbit/s. There are 40 images of 200 to 900 MB, in four
families that each share a layer of 150 MB. The n-th image is requested 1/n as often as the first.
"""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
import tempfile
from pathlib import Path

from harness.deployments import COMMAND, host, request

MEGABYTE = 1_000_000
WEIGHERS = {"neither": "", "StartupTimeWeigher": "StartupTimeWeigher", "ImageLocalityWeigher": "ImageLocalityWeigher"}
SPREADS = "startup_base_spread = 0.2\nstartup_pull_spread = 0.2\n"


def simulate(seed, requests):
    rng = random.Random(seed)
    images = [
        {
            "name": f"app-{number}",
            "size": {"amd64": rng.randint(200, 900) * MEGABYTE},
            "layers": {"amd64": [{"digest": f"base-{number % 4}", "size": 150 * MEGABYTE}]},
        }
        for number in range(40)
    ]
    hosts = [host(f"host-{n}", 16, 65536, bandwidth_mbps=100 if n < 40 else 1000) for n in range(60)]
    Path("fleet.json").write_text(json.dumps({"hosts": hosts, "images": images}))
    requested = rng.choices(images, [1 / (number + 1) for number in range(len(images))], k=requests)
    size = {"resources": {"VCPU": 2, "MEMORY_MB": 8192}}
    trace = [
        request(f"vm-{n}", at=2 * n, duration=rng.expovariate(1 / 600), image={"name": image["name"]}, **size)
        for n, image in enumerate(requested)
    ]
    Path("trace.json").write_text(json.dumps(trace))
    for name, listed in WEIGHERS.items():
        Path(name).write_text(f"[filter_scheduler]\nweight_classes = all_weighers, {listed}\n{SPREADS}")
    base, *others = WEIGHERS
    command = [*COMMAND, "--config-file", base, "simulate", "trace.json", "--inventory=fleet.json", "--format=json"]
    command += [f"--seed={seed}", "--registry-mbps=5000", *(f"--compare={name}" for name in others)]
    return [json.loads(line) for line in subprocess.check_output(command).splitlines()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=1000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        runs = [simulate(seed, args.requests) for seed in range(args.seeds)]
    for name, outcomes in zip(WEIGHERS, zip(*runs, strict=True), strict=True):
        means = [each["startup_seconds"]["mean"] for each in outcomes]
        print(
            f"{name:22} mean start-up {statistics.mean(means):.1f} s ({min(means):.1f} to {max(means):.1f}), "
            f"{statistics.mean(each['bytes_pulled'] for each in outcomes) / 1e9:.0f} GB pulled, "
            f"{statistics.mean(each['acceptance'] for each in outcomes):.1%} accepted"
        )


if __name__ == "__main__":
    main()
