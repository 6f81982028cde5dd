"""Runs shardsched as a deployment's scheduler, configured with nova.conf and one file of its own."""

import json
import re
import subprocess
import sys
import uuid

import sqlalchemy

from harness.monitoring import StatusClient
from stack.clients import eventually
from stack.deployment import environment, write_conf
from stack.schedulers import Scheduler

COMMAND = [sys.executable, "-I", "-c", "import sys; from shardsched.cli.main import main; sys.exit(main())"]


class Shardsched(Scheduler):
    """`shardsched serve` on a new ledger.

    `settings`, as {section: {option: value}}, goes into shardsched's own file.
    """

    def __init__(self, deployment, *, settings=None, db_sync=True):
        name = f"shardsched_{uuid.uuid4().hex[:8]}"
        with deployment.connect("api") as connection:
            connection.exec_driver_sql(f"CREATE DATABASE {name}")
        self.ledger_url = f"{deployment.databases['api'].rpartition('/')[0]}/{name}"
        databases = {
            "shardsched_database": {"connection": self.ledger_url},
            "placement_database": {"connection": deployment.databases["placement"]},
        }
        self.conf = write_conf(deployment.folder / f"{name}.conf", databases, settings or {})
        self.log = deployment.folder / f"{name}.log"
        self._program = [*COMMAND, "--config-file", str(deployment.nova_conf), "--config-file", str(self.conf)]
        super().__init__(deployment, name, [*self._program, "serve"])
        if db_sync:
            synced = self.run("db", "sync")
            assert synced.returncode == 0, synced.stderr

    def status_client(self):
        """Return a client of the running router's status server, which needs `[status] listen`."""
        return StatusClient.at(eventually(lambda: re.findall(r"page is at http://.*:(\d+)/", self.log.read_text()))[-1])

    def run(self, *arguments):
        """Run another shardsched command and wait for it."""
        command = [*self._program, *arguments]
        return subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=120, check=False)

    def start_command(self, *arguments, **variables):
        """Start another shardsched command, with these environment variables. Return its `subprocess.Popen`."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([*self._program, *arguments], env=environment(**variables), **pipes)

    def rows(self, *arguments, status=0):
        done = self.run(*arguments, "--format", "json")
        assert done.returncode == status, done.stdout + done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    def ledger_text(self):
        """Return every value in every table of the ledger, as text."""
        with sqlalchemy.create_engine(self.ledger_url, poolclass=sqlalchemy.NullPool).connect() as connection:
            tables = connection.exec_driver_sql("SHOW TABLES").scalars().all()
            rows = [row for table in tables for row in connection.exec_driver_sql(f"SELECT * FROM `{table}`")]
        return repr([tuple(row) for row in rows])


def trial_router(deployment, folder, **general):
    """Run a router on the deployment's broker but outside Nova mode. The router is expected to exit by itself."""
    settings = {
        "DEFAULT": {"transport_url": deployment.transport_url, **general},
        "database": {"connection": f"sqlite:///{folder}/trial.db"},
    }
    command = [*COMMAND, "--config-file", str(write_conf(folder / "trial.conf", settings)), "router"]
    return subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=120, check=False)
