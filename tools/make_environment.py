"""Create or update a virtual environment, then exec a program in it. environment.sh calls this only when needed."""

import fcntl
import importlib.util
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import IO


class SetupFailed(Exception):
    pass


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def run_step(command: list[str], lock: IO[str], failure: str) -> None:
    # The step must not use stdin or stdout, which are for the program that runs afterwards. The step inherits the lock,
    # so that the environment stays locked if this process is killed while the step is running.
    step = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, pass_fds=[lock.fileno()], check=False)
    if step.returncode != 0:
        raise SetupFailed(failure)


def create(venv: Path, lock: IO[str]) -> None:
    if not all(map(importlib.util.find_spec, ["venv", "ensurepip"])):
        package = f"python{sys.version_info.major}.{sys.version_info.minor}-venv"
        raise SetupFailed(
            f"this Python has no working venv module. On Debian or Ubuntu: sudo apt-get install {package}"
        )
    run_step([sys.executable, "-I", "-m", "venv", "--clear", str(venv)], lock, "venv failed, as shown above.")


def prepare(root: Path, venv: Path, requirement: str, program: str) -> None:
    """Install `requirement` in `venv`, unless the environment's stamp file shows that it is up to date.

    The stamp records a successful install: the requirement, the path of the checkout and a copy of setup.cfg.
    """
    stamp, python = venv / "stamp", venv / "bin" / "python"
    stamp_header = os.fsencode(f"{requirement}\n{root}\n")
    with Path(f"{venv}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for another process to finish setting up {venv} ...")
            fcntl.flock(lock, fcntl.LOCK_EX)

        new_stamp = stamp_header + (root / "setup.cfg").read_bytes()
        is_intact = all(path.exists() for path in (stamp, python, venv / "bin" / program))
        old_stamp = stamp.read_bytes() if is_intact else b""
        if old_stamp == new_stamp:
            return

        # Without the stamp the environment counts as broken, so an interrupted run is redone from the start.
        stamp.unlink(missing_ok=True)
        if old_stamp.startswith(stamp_header):
            say(f"setup.cfg has changed; updating {venv} ...")
        else:
            say(f"Installing {program} in {venv}; this happens once ...")
            create(venv, lock)
        pip = [str(python), "-I", "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-input"]
        run_step([*pip, requirement], lock, "pip failed, as shown above. Fix that and run this again.")
        stamp.write_bytes(new_stamp)


def main() -> int:
    root, venv, requirement, program, *arguments = sys.argv[1:]
    # SIGTERM becomes an exception, because subprocess.run then kills the step that is running.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    try:
        prepare(Path(root), Path(venv), requirement, program)
        executable = str(Path(venv, "bin", program))
        os.execv(executable, [executable, *arguments])
    except (SetupFailed, OSError) as error:
        say(f"Cannot set up {venv}: {error}")
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main())
