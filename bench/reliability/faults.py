"""Send requests while workers, routers, the broker and the database are killed and frozen, and connections go silent.

Then compare the ledger with the callers' own record: every placement that was reported is on that host, nothing is
placed twice, nothing else is left claimed, nothing that the queue accepted is lost, no gang is partly placed, and the
audit is clean. The exit status is 1 if any of these checks fails.

The seed determines the faults, their targets and each caller's requests, but not the exact timing of a fault.
"""

import argparse
import shutil
import sys
import time
from collections import Counter

from bench.common import timing
from harness import faults
from harness.servers import MariaDB, PostgreSQL

DATABASES = {"mariadb": MariaDB, "postgresql": PostgreSQL}


def format_counts(counts):
    return ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items())) or "none"


def run(name, options):
    plan, started = faults.full_plan(options.seed), time.monotonic()

    def log_round(round_of_faults):
        print(f"{time.monotonic() - started:5.0f} s  {', '.join(map(str, round_of_faults))}", file=sys.stderr)

    with timing.deployment(faults.CONFIG, DATABASES[name]) as cloud:
        try:
            result = faults.run(cloud, cloud.broker, cloud.database, options.requests, plan, options.seed, log_round)
        finally:
            if options.logs:
                shutil.copytree(cloud.folder, f"{options.logs}/{name}", dirs_exist_ok=True)
    print(f"\n{name}: {options.requests:,} requests in {time.monotonic() - started:.0f} s, seed {options.seed}")
    print("  faults:", format_counts(Counter(f"{fault.action} {fault.target}" for each in plan for fault in each)))
    print("  outcomes:", format_counts(result.outcomes))
    print("  errors that callers saw:", format_counts(result.errors))
    print(f"  longest delay: {result.longest_delay:.1f} s")
    print(f"  violations: {len(result.violations)}", *result.violations[:50], sep="\n    ", flush=True)
    return not result.violations


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--database", choices=DATABASES, action="append", help="by default, each in turn")
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--logs", metavar="FOLDER", help="keep the services' logs there")
    options = parser.parse_args()
    print(timing.describe_machine())
    passed = [run(name, options) for name in options.database or DATABASES]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
