"""Starts services quickly, by forking them from a process that has already done their slow imports."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
from importlib import metadata

_FORKING = multiprocessing.get_context("forkserver")
_FORKING.set_forkserver_preload(
    [
        "shardsched.cli.services.launchers",
        *sorted({each.module for each in metadata.distribution("shardsched").entry_points}),
        "oslo_messaging._drivers.impl_rabbit",
        "psycopg",
        "pymysql",
        "pytest",
        *(f"sqlalchemy.dialects.{name}" for name in ("mysql", "postgresql", "sqlite")),
    ]
)


class Forked:
    """The `shardsched` command in its own process session, with the subset of Popen's methods that the tests use."""

    def __init__(self, arguments, log, env, site):
        self._process = _FORKING.Process(target=_run_command, args=(arguments, log, env, site))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("shardsched", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


def _run_command(arguments, log, env, site):
    from shardsched.cli.main import main

    os.setsid()
    with log.open("a") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(env)
    sys.path.append(str(site))
    sys.exit(main(arguments))
