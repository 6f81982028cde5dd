"""Installing the first release beside the current code, and running either version in subprocesses."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from typing import NamedTuple

OLD_COMMIT = "82f927e77e39812b54c72d26f1e81cac54c48327"
OLD_SCHEMA = "0001"

FOLDER = Path(__file__).resolve().parent
CHECKOUT = FOLDER.parents[1]
_RUNNER = FOLDER / "run_commands.py"


def pip_install(source, target):
    offline = ["--quiet", "--no-index", "--no-build-isolation", "--no-deps", "--no-compile"]
    subprocess.run([sys.executable, "-I", "-m", "pip", "install", *offline, "--target", target, source], check=True)


def create_environment(folder, site):
    """Create a virtual environment whose only shardsched is the one in `site`, and return its interpreter.

    Putting `site` first on the path is not enough. shardsched is a namespace package, so Python would also find the
    current code's subpackages. The environment therefore links to every installed package except shardsched.
    """
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "shardsched" not in package.name:
            (packages / package.name).symlink_to(package)
    (packages / "old.pth").write_text(f"{site}\n")
    return folder / "bin" / "python"


class Result(NamedTuple):
    """The outcome of a command. `status` is None if the command raised an exception."""

    status: int | None
    out: str
    err: str

    @property
    def rows(self):
        return [json.loads(line) for line in self.out.splitlines()]


class Installation(contextlib.ExitStack):
    """An interpreter that has one version of shardsched. `plugins` is a folder of further installed packages."""

    def __init__(self, python, home, plugins=None):
        super().__init__()
        self._python, self._home = python, home
        self._env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "XDG_"))}
        self._env |= {"HOME": str(home)} | ({"PYTHONPATH": str(plugins)} if plugins else {})
        self._runner = self.enter_context(self._start(_RUNNER, stdin=subprocess.PIPE, stdout=subprocess.PIPE))

    def run(self, *arguments):
        """Run a `shardsched` command that ends by itself. All such commands share one process."""
        print(json.dumps(list(map(str, arguments))), file=self._runner.stdin, flush=True)
        return Result(**json.loads(self._runner.stdout.readline()))

    def run_python(self, *arguments):
        """Run Python in a new process, and return the JSON that it prints, if any."""
        with self._start(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            out, err = process.communicate()
        assert process.returncode == 0, err
        return json.loads(out or "null")

    @contextlib.contextmanager
    def service(self, *arguments, log):
        """Run a `shardsched` service in a new process, until the block ends."""
        with log.open("w") as output, self._start(_RUNNER, *arguments, stdout=output, stderr=output) as process:
            yield process

    @contextlib.contextmanager
    def _start(self, *arguments, stdin=subprocess.DEVNULL, **streams):
        options = {"cwd": self._home, "env": self._env, "text": True, "start_new_session": True}
        with subprocess.Popen([self._python, *arguments], stdin=stdin, **streams, **options) as process:
            try:
                yield process
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
