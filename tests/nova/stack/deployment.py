"""The parts that every Nova deployment has: databases, virtual hosts, nova.conf and Placement."""

import configparser
import contextlib
import functools
import json
import os
import subprocess
import types
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import sqlalchemy

from harness.servers import Process, ServerFailed, free_port
from stack.clients import Placement
from stack.fleet import CELLS, uuid_of
from stack.releases import UNDER_TEST, python_of


def write_conf(path, *layers):
    """Write {section: {option: value}} mappings as one file. Later mappings take precedence."""
    parser = configparser.RawConfigParser(default_section="none")
    for layer in layers:
        parser.read_dict(layer)
    with path.open("w") as file:
        parser.write(file)
    return path


def environment(**more):
    """Return a child process's environment, in which it can import this package and sees no proxy or OS_* variables."""
    stack_parent = Path(__file__).resolve().parent.parent
    return {"PATH": os.defpath, "PYTHONPATH": str(stack_parent), "PYTHONWARNINGS": "ignore", **more}


def module_command(module, *arguments, release=UNDER_TEST):
    """Return the command line that runs a module of the tests beside a release of Nova."""
    return [python_of(release), "-P", "-m", module, *map(str, arguments)]


def launcher(program, *arguments, release=UNDER_TEST):
    """Return the command line of a program that is installed with a release of Nova, such as nova-manage."""
    return module_command("stack.launch", program, *arguments, release=release)


@functools.cache
def describe(release=UNDER_TEST):
    """Return the fields that `stack.describe` prints for a release, as attributes."""
    printed = subprocess.check_output(module_command("stack.describe", release=release), env=environment())
    return types.SimpleNamespace(**json.loads(printed))


class Deployment:
    """A context manager. `folder` receives the configuration files and a log for each service.

    `settings`, as {section: {option: value}}, goes into `nova_conf`, the controllers' file. `databases` has the URLs
    of api, cell0, cell1, cell2 and placement. No scheduler is started: see `stack.schedulers`.
    """

    def __init__(self, folder, rabbitmq, mariadb, *, settings=None, placement_workers=2):
        self.folder = Path(folder)
        self.nova_conf = self.folder / "nova.conf"
        prefix = f"nova_{uuid.uuid4().hex[:8]}"
        names = ["api", "cell0", *CELLS, "placement"]
        self.databases = {name: mariadb.new_database(f"{prefix}_{name}") for name in names}
        self.transport_url = rabbitmq.new_vhost()
        self.cell_transport_urls = {cell: rabbitmq.new_vhost() for cell in CELLS}
        self._placement_port = free_port()
        self.placement = Placement(f"http://127.0.0.1:{self._placement_port}")
        self._placement_workers = placement_workers
        self._settings = settings or {}
        self.cleanup = contextlib.ExitStack()
        self.processes = {}

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        while self.processes:
            self.kill(next(iter(self.processes)))
        self.cleanup.close()

    def spawn(self, name, command, **variables):
        """Start a service that ends with the deployment. It logs to NAME.log."""
        assert name not in self.processes, f"{name} is already running"
        log = self.folder / f"{name}.log"
        self.processes[name] = Process(command, log, cwd=self.folder, env=environment(**variables))
        return self.processes[name]

    def stop(self, name):
        self.processes.pop(name).stop()

    def kill(self, name):
        self.processes.pop(name).kill()

    def restart_placement(self):
        self.kill("placement")
        self._start_placement()

    def manage(self, *arguments):
        """Run nova-manage and return what it printed."""
        return self._run(launcher("nova-manage", "--config-file", self.nova_conf, *arguments))

    @contextlib.contextmanager
    def connect(self, database):
        """Open a transaction in one of `databases`."""
        with sqlalchemy.create_engine(self.databases[database], poolclass=sqlalchemy.NullPool).begin() as connection:
            yield connection

    def _shared_settings(self):
        """Return the settings that controllers and computes share."""
        return {
            "DEFAULT": {"host": "controller", "my_ip": "127.0.0.1", "state_path": self.folder},
            "oslo_concurrency": {"lock_path": self.folder},
            "oslo_messaging_notifications": {"driver": "noop"},
            "placement": self._service_at(self.placement.url),
        }

    @staticmethod
    def _service_at(url):
        return {"auth_type": "admin_token", "token": "admin", "endpoint": url, "endpoint_override": url}

    def _start(self):
        controller = {
            "DEFAULT": {"transport_url": self.transport_url},
            "api_database": {"connection": self.databases["api"]},
            "database": {"connection": self.databases["cell0"]},
            "conductor": {"workers": 1},
            "scheduler": {"workers": 1},
        }
        write_conf(self.nova_conf, self._shared_settings(), controller, self._settings)
        with ThreadPoolExecutor() as pool:
            for step in [pool.submit(self._start_placement), pool.submit(self._create_nova_schema)]:
                step.result()

    def _create_nova_schema(self):
        cells = [{"name": "cell0", "uuid": str(uuid.UUID(int=0)), "transport_url": "none:///"}]
        cells += [{"name": c, "uuid": uuid_of(c), "transport_url": url} for c, url in self.cell_transport_urls.items()]
        cells = [cell | {"database_connection": self.databases[cell["name"]]} for cell in cells]
        self._run(module_command("stack.schema", self.nova_conf, json.dumps(cells)))

    def _start_placement(self):
        settings = {
            "api": {"auth_strategy": "noauth2"},
            "placement_database": {"connection": self.databases["placement"]},
        }
        conf = write_conf(self.folder / "placement.conf", settings)
        self._run(launcher("placement-manage", "--config-file", conf, "db", "sync"))
        command = self._gunicorn(self._placement_port, f"--workers={self._placement_workers}")
        command.append("placement.wsgi:init_application()")
        self.spawn("placement", command, OS_PLACEMENT_CONFIG_DIR=str(self.folder)).wait_until(self.placement.is_up)

    @staticmethod
    def _gunicorn(port, *options):
        return launcher("gunicorn", f"--bind=127.0.0.1:{port}", "--no-control-socket", "--timeout=300", *options)

    def _run(self, command):
        done = subprocess.run(command, cwd=self.folder, env=environment(), capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise ServerFailed(f"{command[3:5]} exited with status {done.returncode}:\n{done.stdout}{done.stderr}")
        return done.stdout
