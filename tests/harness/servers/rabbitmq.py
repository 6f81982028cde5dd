"""A private message broker."""

import json
import os
from pathlib import Path

import amqp

from harness.servers.base import LOOPBACK, Process, Server, find_program, free_port, is_listening


class RabbitMQ(Server):
    """One node with no plugins, its own port mapper, and the user guest/guest. `durable` has no effect.

    Every rabbitmqctl call is slow, so virtual hosts are created `vhosts` at a time. Each one makes a restart slower.
    """

    def __init__(self, *, durable=False, vhosts=3):
        # Debian's scripts on PATH are wrappers that switch to the system's own account and data.
        real_scripts = ["/usr/lib/rabbitmq/bin"]
        self._server = find_program("rabbitmq-server", "rabbitmq-server", real_scripts)
        self._control = find_program("rabbitmqctl", "rabbitmq-server", real_scripts)
        self._epmd = find_program("epmd", "rabbitmq-server")
        super().__init__(durable=durable)
        self._distribution_port = free_port()
        self._epmd_port = free_port()
        self._port_mapper = None
        self._vhosts_made, self._vhosts_at_once = 0, vhosts
        self._unused_vhosts = []

    @property
    def url(self):
        """The oslo.messaging transport URL of the default virtual host."""
        return f"rabbit://guest:guest@{LOOPBACK}:{self.port}/"

    def new_vhost(self):
        """Return the transport URL of an unused virtual host."""
        if not self._unused_vhosts:
            vhosts = self._next_vhosts()
            self._run([self._control, "import_definitions", self._define(vhosts, "more.json")], env=self._environment())
            self._process.wait_until(lambda: all(map(self._opens, vhosts)))
            self._unused_vhosts = vhosts
        return self.url + self._unused_vhosts.pop(0)

    def control(self, *arguments):
        """Run rabbitmqctl, and return what it prints."""
        return self._run([self._control, "--silent", *arguments], env=self._environment())

    def stop(self):
        super().stop()
        self._end_port_mapper()

    def kill(self):
        super().kill()
        self._end_port_mapper()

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
            f"load_definitions = {definitions}\n"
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
