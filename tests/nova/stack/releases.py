"""Finds the Python that has each release of Nova and Placement.

The tests and shardsched run beside the newest release. No older release admits shardsched's oslo.messaging, so each has
a virtual environment of its own, as in a real cloud. NOVA_RELEASE names the release that the tests' clouds run,
and NOVA_COMPUTE_RELEASE may name an older one for their computes, as in the middle of an upgrade.
"""

import fcntl
import functools
import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

OLDEST, NEWEST = 29, 34
UNDER_TEST = int(os.environ.get("NOVA_RELEASE", NEWEST))
OF_COMPUTES = int(os.environ.get("NOVA_COMPUTE_RELEASE", UNDER_TEST))

_PINS = Path(__file__).resolve().parent.parent / "releases"
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shardsched")


@functools.cache
def python_of(release):
    """Return the path of the release's Python. An older release is installed on first use, from releases/N.txt."""
    if release == NEWEST:
        return sys.executable
    if not OLDEST <= release < NEWEST:
        raise ValueError(f"the tests can run Nova {OLDEST} to {NEWEST}, and not {release}")
    pins = _PINS / f"{release}.txt"
    # A change of the pins or of the Python version leads to a new environment.
    digest = hashlib.sha256(pins.read_bytes() + sys.version.encode()).hexdigest()[:8]
    folder = _CACHE / f"nova{release}-{digest}"
    python, finished = folder / "bin" / "python", folder / "finished"
    _CACHE.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not finished.exists():
            venv.create(folder, clear=True, symlinks=True, with_pip=True)
            command = [python, "-I", "-m", "pip", "install", "--no-compile", "--requirement", pins]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            if done.returncode != 0:
                raise RuntimeError(f"pip could not install {pins}:\n{done.stderr[-4000:]}")
            finished.touch()
    return str(python)
