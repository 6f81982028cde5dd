"""Out-of-tree classes for the tests, and a way to run them under a Python that keeps Nova on loopback."""

import importlib.util
import shlex
from pathlib import Path

BLAZAR = "blazarnova.scheduler.filters.blazar_filter.BlazarFilter"
FAILURE_DOMAIN = "nova_scheduler_filters.failure_domain_filter.FailureDomainFilter"


def python_on_loopback(python, folder):
    """Write a program that stands for `python` in `[out_of_tree] python`, and return its path.

    The published filters are linked into its path, because an older Nova's environment does not have them.
    """
    packages = Path(folder, "packages")
    if not packages.exists():
        packages.mkdir()
        for name in (path.partition(".")[0] for path in (BLAZAR, FAILURE_DOMAIN)):
            (packages / name).symlink_to(Path(importlib.util.find_spec(name).origin).parent)
    program = Path(folder, "python-on-loopback")
    script = Path(__file__).with_name("run_on_loopback.py")
    command = shlex.join(map(str, (python, script)))
    program.write_text(f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH":{shlex.quote(str(packages))} exec {command} "$@"\n')
    program.chmod(0o755)
    return program
