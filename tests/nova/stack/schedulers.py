"""Starts and stops the scheduler that serves a deployment's `scheduler` topic."""

import contextlib
import uuid
from pathlib import Path
from urllib.parse import urlsplit

import amqp

from stack.deployment import launcher, write_conf


def consumers(transport_url, queue):
    """Return the number of consumers of a queue."""
    with _connect(transport_url) as broker:
        return _count_consumers(broker.channel(), queue)


def _connect(transport_url):
    url = urlsplit(transport_url)
    return amqp.Connection(f"{url.hostname}:{url.port}", url.username, url.password, virtual_host=url.path[1:])


def _count_consumers(channel, queue):
    # The broker closes the channel after an error, and amqp opens it again.
    with contextlib.suppress(amqp.NotFound):
        return channel.queue_declare(queue, passive=True).consumer_count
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
        # A new connection for each poll would take CPU time from the scheduler that is starting.
        with _connect(self._deployment.transport_url) as broker:
            channel = broker.channel()
            expected = _count_consumers(channel, "scheduler") + self._listeners
            self.spawn().wait_until(lambda: _count_consumers(channel, "scheduler") >= expected)

    def stop(self):
        """Stop the scheduler gracefully, letting it finish the requests that it has received."""
        if self._name in self._deployment.processes:
            self._deployment.stop(self._name)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()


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
