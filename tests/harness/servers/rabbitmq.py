"""A private message broker."""

import json
import os
from pathlib import Path
from urllib.parse import urlsplit

import amqp

from harness.servers.base import LOOPBACK, Process, Server, find_conda_program, find_program, free_port, is_listening

# This is the default of RabbitMQ 4. Older versions accept more.
MAX_MESSAGE_BYTES = 16 * 2**20


def vhost_of(transport_url):
    return urlsplit(transport_url).path[1:]


def without_options(transport_url):
    return transport_url.partition("?")[0]


def amqp_url_of(transport_url):
    """Return the URL with which kombu reaches the same virtual host."""
    return without_options(transport_url).replace("rabbit://", "amqp://")


class RabbitMQ(Server):
    """One node with no plugins, its own port mapper, and the user guest/guest. `durable` has no effect.

    Every rabbitmqctl call is slow, so virtual hosts are created `vhosts` at a time. Each one makes a restart slower.
    """

    _url_query = _more_settings = ""

    def __init__(self, *, durable=False, vhosts=3):
        self._server, self._control, self._epmd = self._find_programs()
        super().__init__(durable=durable)
        self._distribution_port = free_port()
        self._epmd_port = free_port()
        self._port_mapper = None
        self._vhosts_made, self._vhosts_at_once = 0, vhosts
        self._unused_vhosts = []

    @property
    def url(self):
        """The oslo.messaging transport URL of the default virtual host."""
        return self._url_of("")

    def new_vhost(self):
        """Return the transport URL of an unused virtual host."""
        if not self._unused_vhosts:
            vhosts = self._next_vhosts()
            self._run([self._control, "import_definitions", self._define(vhosts, "more.json")], env=self._environment())
            self._process.wait_until(lambda: all(map(self._opens, vhosts)))
            self._unused_vhosts = vhosts
        return self._url_of(self._unused_vhosts.pop(0))

    def control(self, *arguments):
        """Run rabbitmqctl, and return what it prints."""
        return self._run([self._control, "--silent", *arguments], env=self._environment())

    def stop(self):
        super().stop()
        self._end_port_mapper()

    def kill(self):
        super().kill()
        self._end_port_mapper()

    def _find_programs(self):
        # Debian's scripts on PATH are wrappers that switch to the system's own account and data.
        names = ("rabbitmq-server", "rabbitmqctl", "epmd")
        return [find_program(name, "rabbitmq-server", ["/usr/lib/rabbitmq/bin"]) for name in names]

    def _url_of(self, vhost):
        return f"rabbit://guest:guest@{LOOPBACK}:{self.port}/{vhost}{self._url_query}"

    def _end_port_mapper(self):
        if self._port_mapper is not None:
            self._port_mapper.kill()
            self._port_mapper = None

    def _next_vhosts(self):
        first, self._vhosts_made = self._vhosts_made, self._vhosts_made + self._vhosts_at_once
        return [f"test_{number}" for number in range(first, self._vhosts_made)]

    def _define(self, vhosts, file_name, **more):
        everything = {"user": "guest", "configure": ".*", "write": ".*", "read": ".*"}
        definitions = {
            "vhosts": [{"name": name} for name in vhosts],
            "permissions": [{"vhost": name, **everything} for name in vhosts],
        }
        path = self.folder / file_name
        path.write_text(json.dumps(definitions | more))
        return path

    def _initialize(self):
        self._unused_vhosts = self._next_vhosts()
        guest = {"name": "guest", "password": "guest", "tags": "administrator"}
        definitions = self._define(["/", *self._unused_vhosts], "definitions.json", users=[guest])
        (self.folder / "plugins").write_text("[].\n")
        (self.folder / "rabbitmq-env.conf").touch()
        (self.folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = {LOOPBACK}:{self.port}\n"
            f"distribution.listener.interface = {LOOPBACK}\n"
            f"max_message_size = {MAX_MESSAGE_BYTES}\n"
            f"load_definitions = {definitions}\n{self._more_settings}"
        )

    def _environment(self):
        return {
            "PATH": os.pathsep.join([str(Path(self._epmd).parent), os.environ.get("PATH", os.defpath)]),
            "HOME": str(self.folder),
            "LANG": "C.UTF-8",
            "ERL_EPMD_PORT": str(self._epmd_port),
            "ERL_EPMD_ADDRESS": LOOPBACK,
            # No Erlang VM, including those of the tools, may start a port mapper, listen beyond loopback, or busy-wait.
            "ERL_FLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} "
            "+sbwt none +sbwtdcpu none +sbwtdio none",
            "RABBITMQ_NODENAME": f"test{self.port}@localhost",
            "RABBITMQ_DIST_PORT": str(self._distribution_port),
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "rabbitmq-env.conf"),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.folder / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder),
            "RABBITMQ_LOGS": "-",
        }

    def _launch(self):
        log = self.folder / "log"
        self._port_mapper = Process([self._epmd, "-port", str(self._epmd_port), "-address", LOOPBACK], log)
        self._port_mapper.wait_until(lambda: is_listening(self._epmd_port))
        return Process([self._server], log, cwd=self.folder, env=self._environment())

    def _is_ready(self):
        return self._opens("/")

    def _opens(self, vhost):
        try:
            with amqp.Connection(f"{LOOPBACK}:{self.port}", virtual_host=vhost):
                return True
        except (OSError, amqp.AMQPError):
            return False


class RabbitMQ4(RabbitMQ):
    """RabbitMQ 4 from a conda environment. Like 4.3, it denies transient queues, so its URLs ask for quorum queues."""

    _url_query = "?rabbit_quorum_queue=true&rabbit_transient_quorum_queue=true"
    _more_settings = "deprecated_features.permit.transient_nonexcl_queues = false\n"

    def __init__(self, environment, **options):
        self._conda_environment = environment
        super().__init__(**options)

    def _find_programs(self):
        paths = ("lib/rabbitmq/sbin/rabbitmq-server", "lib/rabbitmq/sbin/rabbitmqctl", "bin/epmd")
        return [find_conda_program(self._conda_environment, path) for path in paths]
