"""Starts and stops the scheduler that serves a deployment's `scheduler` topic."""

import uuid
from pathlib import Path
from urllib.parse import urlsplit

import amqp

from stack.deployment import launcher, write_conf


def consumers(transport_url, queue):
    """Return the number of consumers of a queue."""
    url = urlsplit(transport_url)
    with amqp.Connection(f"{url.hostname}:{url.port}", url.username, url.password, virtual_host=url.path[1:]) as broker:
        try:
            return broker.channel().queue_declare(queue, passive=True).consumer_count
        except amqp.NotFound:
            return 0


class Scheduler:
    """A context manager for any command that serves the topic, such as `shardsched serve`.

    `start` returns once `listeners` more processes are consuming, so one scheduler can start before another stops.
    """

    def __init__(self, deployment, name, command, *, listeners=1):
        self._deployment = deployment
        self._name = name
        self._command = command
        self._listeners = listeners

    @property
    def pid(self):
        return self._deployment.processes[self._name].pid

    def spawn(self):
        """Start the command without waiting for it."""
        return self._deployment.spawn(self._name, self._command)

    def start(self):
        expected = self._consumers() + self._listeners
        self.spawn().wait_until(lambda: self._consumers() >= expected)

    def stop(self):
        """Stop the scheduler gracefully, letting it finish the requests that it has received."""
        if self._name in self._deployment.processes:
            self._deployment.stop(self._name)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()

    def _consumers(self):
        return consumers(self._deployment.transport_url, "scheduler")


def stock_scheduler(deployment, *, settings=None, workers=1):
    """Return nova-scheduler, configured with `settings` on top of the deployment's nova.conf."""
    name = f"nova-scheduler-{uuid.uuid4().hex[:8]}"
    # By default, a stopping oslo.messaging server acknowledges and drops the calls that reach it between `stop` and
    # the deletion of its fanout queue. With the queue manager it deletes nothing, and they go back to the queue.
    messaging = {"use_queue_manager": True, "hostname": "controller", "processname": name}
    deployment.cleanup.callback(Path(f"/dev/shm/controller_{name}_qmanager").unlink, missing_ok=True)
    defaults = {"scheduler": {"workers": workers}, "oslo_messaging_rabbit": messaging}
    own = write_conf(deployment.folder / f"{name}.conf", defaults, settings or {})
    command = launcher("nova-scheduler", "--config-file", deployment.nova_conf, "--config-file", own)
    return Scheduler(deployment, name, command, listeners=workers)
