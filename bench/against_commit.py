"""Compares this checkout's bulk rate for plain requests with an earlier commit's, in one process each on SQLite."""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
HOSTS, CALLS, REQUESTS = 5000, 2, 1000


def serve_rounds(site, folder):
    """For each line of input, place some thousands of instances and print the seconds that it took."""
    sys.path[:0] = [site] if site else []
    from shardsched.cli import wiring
    from shardsched.conf.loading import load

    assert wiring.__file__.startswith(site or str(CHECKOUT)), wiring.__file__
    config, names = Path(folder, "bench.conf"), itertools.count()
    config.write_text(f"[database]\nconnection = sqlite:///{folder}/ledger.db\n")
    with wiring.open_scheduler(load([str(config)], [folder])) as client:
        resources = {"VCPU": 128, "MEMORY_MB": 524288}
        client.report({"hosts": [{"name": f"host-{number}", "resources": resources} for number in range(HOSTS)]})
        for _ in sys.stdin:
            began = time.perf_counter()
            for _ in range(CALLS):
                size = {"VCPU": 2, "MEMORY_MB": 4096}
                requests = [{"instances": [f"vm-{next(names)}"], "resources": size} for _ in range(REQUESTS)]
                assert all(decision.placements for decision in client.schedule_many(requests))
            seconds = time.perf_counter() - began
            # The history is written after the reply, and must not overlap the other process's round.
            time.sleep(0.4)
            print(seconds, flush=True)


def install(commit, folder):
    source, site = folder / "source", folder / "site"
    source.mkdir()
    archive = subprocess.run(["git", "archive", commit], cwd=CHECKOUT, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-x"], cwd=source, input=archive, check=True)
    offline = ["--quiet", "--no-index", "--no-build-isolation", "--no-deps"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", site, source], check=True)
    return str(site)


def rate(side):
    print(file=side.stdin, flush=True)
    return CALLS * REQUESTS / float(side.stdout.readline())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:

        def start(site):
            command = [sys.executable, "-I", __file__, "--serve", site, tempfile.mkdtemp(dir=scratch)]
            return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

        with start(install(args.commit, Path(scratch))) as old, start("") as new:
            _warm_up, *rounds = ((rate(old), rate(new)) for _ in range(args.rounds + 1))
    ratios = [new_rate / old_rate for old_rate, new_rate in rounds]
    before, after = map(statistics.median, zip(*rounds, strict=True))
    print(f"{HOSTS:,} hosts, medians of {args.rounds} rounds: {before:,.0f}/s at {args.commit}, {after:,.0f}/s here")
    print(f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    serve_rounds(*sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main()
