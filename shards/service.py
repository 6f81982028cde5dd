"""The worker service, which serves one shard on the message broker."""

import logging
import threading
import time
from contextlib import suppress
from typing import Any

import oslo_messaging

from shardsched.conf import summaries
from shardsched.conf.settings import Settings
from shardsched.db.ledger import Ledger
from shardsched.db.services.processes import ProcessHeartbeat, ProcessInfo
from shardsched.model.errors import SchedulerError
from shardsched.model.queue.proposals import with_short_alternates
from shardsched.rpc import protocol
from shardsched.rpc.server import start_server
from shardsched.shards.periodic_tasks import WorkerPeriodicTasks
from shardsched.shards.state.framework_cache import FrameworkCache
from shardsched.shards.worker import Worker

LOG = logging.getLogger(__name__)

# Each open call needs a thread. A router has at most two open `schedule` calls to a worker. But it has a `collect` call
# for each caller that waits for a slow plugin, so the limit is high. Threads are started on demand.
_THREADS = 8192
_STOP_NOTICE_SECONDS = 0.8  # Long enough for every router to reread the live workers, and see that one is stopping.


class WorkerEndpoint:
    target = oslo_messaging.Target(namespace=protocol.WORKER_NAMESPACE, version=protocol.WORKER_VERSION)

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def schedule(self, _context: object, batch: str) -> str:
        return protocol.encode(self._worker.schedule(protocol.decode_batch_request(batch)))

    def collect(self, _context: object, job_ids: list[str], seconds: float) -> str:
        return protocol.encode(self._worker.waiting_requests.collect(job_ids, seconds))

    def explain(self, _context: object, request: str, host: str | None = None) -> str:
        return protocol.encode(self._worker.explain(protocol.decode_request(request), host))

    def propose(self, _context: object, message: str) -> str:
        response = self._worker.proposer.propose(protocol.decode_propose_request(message))
        return protocol.encode(with_short_alternates(response))

    def bind(self, _context: object, message: str) -> str:
        return protocol.encode(self._worker.bindings.bind(protocol.decode_bind_request(message)))

    def finish(self, _context: object, placed: dict[str, bool]) -> None:
        """Give the worker the outcome of each plan from `propose`: placed or not, by the plan's binding token."""
        self._worker.proposer.finish(placed)

    def metrics(self, _context: object) -> str:
        return protocol.encode(self._worker.metrics())


class WorkerService:
    """A running worker, which serves from construction until `stop`."""

    def __init__(self, shard: str, transport: Any, ledger: Ledger, settings: Settings) -> None:
        self._transport, self._ledger = transport, ledger
        self._topic = protocol.shard_topic(settings.router.topic, shard)
        frameworks = FrameworkCache()
        frameworks.require_usable(settings.rules, [shard], ledger.shard_aggregates())
        self._worker = Worker(shard, ledger, settings, frameworks)
        self._server: Any = None
        self._server_lock = threading.Lock()
        self._tasks = WorkerPeriodicTasks(self._worker, ledger, on_renamed=self._listen)
        self._listen()
        self._tasks.set_addressable(True)
        self._heartbeat = ProcessHeartbeat(ledger.processes, self._describe_process)
        LOG.info("Serving the shard %s as %s", shard, self._worker.registration.name)

    def reconfigure(self, settings: Settings) -> None:
        self._worker.reconfigure(settings)
        with suppress(SchedulerError):
            self._ledger.queue.requeue_shard(self._worker.shard)  # Queued requests may fit under the new rules.

    def stop(self) -> None:
        """Finish the work in progress, and any work that arrives before the routers see that the worker is stopping."""
        self._tasks.set_addressable(False)
        time.sleep(_STOP_NOTICE_SECONDS)
        give_up_at = time.monotonic() + self._worker.settings.router.timeout
        while len(self._worker.waiting_requests) and time.monotonic() < give_up_at:
            time.sleep(_STOP_NOTICE_SECONDS)
        with self._server_lock:
            self._stop_listening()
        self._tasks.stop()
        self._heartbeat.close()

    def _describe_process(self) -> ProcessInfo:
        """Describe this process. Omit other shards' rules, because each shard may have its own configuration file."""
        settings, shard = self._worker.settings, self._worker.shard
        rules = summaries.shard_settings(settings.rules, shard)
        texts = summaries.as_texts(rules) | {"topic": settings.router.topic}
        return ProcessInfo("worker", settings.host, texts, summaries.sources(rules), shard)

    def _listen(self) -> None:
        with self._server_lock:
            self._stop_listening()
            endpoints: list[object] = [WorkerEndpoint(self._worker)]
            names, parts = [self._worker.registration.name], self._ledger.message_parts
            self._server = start_server(self._transport, self._topic, names, endpoints, _THREADS, "direct", parts=parts)

    def _stop_listening(self) -> None:
        if self._server is not None:
            self._server.stop()
            self._server.wait()
            self._server = None
