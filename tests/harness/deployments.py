"""Creates a scheduler to test, either inside the test's process or as real processes on a broker."""

import contextlib
import os
import signal
import subprocess
import sys
import time

from harness.forking import Forked
from shardsched.api import Client
from shardsched.cli.wiring import build_database, open_ledger, open_scheduler
from shardsched.conf.loading import load
from shardsched.db.migrations.migrate import sync
from shardsched.model.errors import Unreachable
from shardsched.shards.audit import audit

COMMAND = [sys.executable, "-I", "-c", "import sys; from shardsched.cli.main import main; sys.exit(main())"]


def host(name, vcpu=8, memory=16384, **fields):
    return {"name": name, "resources": {"VCPU": vcpu, "MEMORY_MB": memory}} | fields


def shard(name, hosts, **metadata):
    return {"name": name, "hosts": list(hosts), "metadata": {"shard": name} | metadata}


def request(*instances, vcpu=1, **fields):
    return {"instances": list(instances), "resources": {"VCPU": vcpu}} | fields


def hosts_of(decision):
    assert hasattr(decision, "placements"), decision
    return [placement.host for placement in decision.placements]


def wait_until(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


class Deployment(contextlib.ExitStack):
    """A configuration file and a ledger. Without a `transport_url`, `client` runs the router and the workers itself.

    The service processes can import the packages in `site`, but the test's process cannot. They are forked, unless
    `forks` is false.
    """

    forks = True

    def __init__(self, folder, database_url, transport_url=None, config=""):
        super().__init__()
        self.folder, self.database_url, self.transport_url = folder, database_url, transport_url
        self.config_file, self.site = folder / "shardsched.conf", folder / "site"
        self.processes = []
        (folder / "conf.d").mkdir(exist_ok=True)
        self.configure(config)
        sync(database_url)
        self.ledger = self.enter_context(open_ledger(self.loaded.settings))
        self.callback(self._end_processes)
        self.client = self.enter_context(Client(transport_url) if transport_url else open_scheduler(self.loaded))

    def configure(self, config):
        broker = f"[DEFAULT]\ntransport_url = {self.transport_url}\n" if self.transport_url else ""
        self.config_file.write_text(f"{broker}[database]\nconnection = {self.database_url}\n{config}")
        self.loaded = load([str(self.config_file)], [str(self.folder / "conf.d")])

    def arguments(self, *arguments):
        return ["--config-file", str(self.config_file), "--config-dir", str(self.folder / "conf.d"), *arguments]

    def command(self, *arguments):
        *python, code = COMMAND
        return [*python, f"import sys; sys.path.append({str(self.site)!r}); {code}", *self.arguments(*arguments)]

    def start(self, *arguments, env=None):
        """Start a service, whose output goes to the file in the returned process's `log` attribute."""
        log = self.folder / f"{arguments[0]}-{len(self.processes)}.log"
        env = os.environ | (env or {})
        with log.open("w") as output:
            if self.forks:
                process = Forked(self.arguments(*arguments), log, env, self.site)
            else:
                streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
                process = subprocess.Popen(self.command(*arguments), **streams, env=env, start_new_session=True)
        process.log = log
        self.processes.append(process)
        return process

    def start_all(self, routers=1, **workers):
        """Start routers, and the given number of workers for each shard, and wait until all serve."""
        started = [self.start("router") for _ in range(routers)]
        started += [self.start("worker", "--shard", name) for name, count in workers.items() for _ in range(count)]
        for process in started:
            self.wait_for_log(process, "Serving the ")
        return started

    def wait_for_log(self, process, text):
        def is_logged():
            assert process.poll() is None, process.log.read_text()
            return text in process.log.read_text()

        wait_until(is_logged, f"{text!r} in {process.log}")

    def wait_for_router(self):
        def answers():
            with contextlib.suppress(Unreachable):
                return self.client.ping(timeout=1) is None

        wait_until(answers, "a router")

    def live_workers(self, shard):
        return [worker for worker in self.ledger.workers.list_live().workers if worker.shard == shard]

    def run_sql(self, statement):
        """Run a statement on the ledger, bypassing the scheduler."""
        with contextlib.closing(build_database(self.loaded.settings)) as database:
            database.write(lambda connection: connection.execute(statement))

    def findings(self):
        settings = self.loaded.settings
        return audit(self.ledger, settings.rules, settings.router).findings

    def placed(self):
        """Return each instance's host according to the ledger."""
        page = self.ledger.allocations()
        found = list(page.items)
        while page.marker:
            page = self.ledger.allocations(page.marker)
            found += page.items
        return {allocation.instance: allocation.host for allocation in found if allocation.state != "target"}

    def _end_processes(self):
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.wait()
