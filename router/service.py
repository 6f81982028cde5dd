"""The router service: serves the RPC API on the message broker, and calls workers through it."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, Final, Protocol

import oslo_messaging

from shardsched.conf.settings import Settings
from shardsched.db.ledger import Ledger
from shardsched.db.services.worker_registrations import LiveWorker, LiveWorkers, WorkerRegistrations
from shardsched.model.decision import Failed, Refused, ShardTrial
from shardsched.model.queue.proposals import BindRequest, ProposeRequest, ProposeResponse, pack, unpack
from shardsched.model.request import Request
from shardsched.router.endpoint import Endpoint
from shardsched.router.queue.notifier import Notifier
from shardsched.router.queue.service import QueueService
from shardsched.router.router import Router
from shardsched.router.status.monitoring import Monitoring
from shardsched.rpc import protocol
from shardsched.rpc.server import start_server
from shardsched.rpc.transport import translate_errors

LOG = logging.getLogger(__name__)

# A call occupies a thread until it is answered. Calls per shard are limited, so no shard can take every thread.
_THREADS = 8192


class RpcWorkerClient:
    def __init__(self, transport: Any, topic: str, registrations: WorkerRegistrations) -> None:
        self._topic, self._registrations = topic, registrations
        target = oslo_messaging.Target(namespace=protocol.WORKER_NAMESPACE, version=protocol.WORKER_VERSION)
        self._client = oslo_messaging.get_rpc_client(transport, target, retry=0)
        self._routers = self._client.prepare(topic=topic, namespace=protocol.NAMESPACE, version=protocol.VERSION)

    def list_workers(self, needed_shards: Collection[str]) -> LiveWorkers:
        return self._registrations.list_live()

    def schedule(self, worker: LiveWorker, batch: protocol.BatchRequest, timeout: float) -> protocol.BatchResponse:
        return protocol.decode_batch_response(self._call(worker, timeout, "schedule", batch=protocol.encode(batch)))

    def collect(self, worker: LiveWorker, job_ids: Sequence[str], timeout: float) -> protocol.BatchResponse:
        # Wait a second longer than the worker does, so that a missing reply still means that the worker is down.
        reply = self._call(worker, timeout + 1, "collect", job_ids=list(job_ids), seconds=timeout)
        return protocol.decode_batch_response(reply)

    def explain(self, worker: LiveWorker, request: Request, timeout: float) -> ShardTrial | Failed:
        reply = self._call(worker, timeout, "explain", request=protocol.encode(request))
        trial: ShardTrial | Failed = protocol.decode_trial(reply)
        return trial

    def propose(self, worker: LiveWorker, message: ProposeRequest, timeout: float) -> ProposeResponse:
        return unpack(self._call(worker, timeout, "propose", message=pack(message)), ProposeResponse)

    def bind(self, worker: LiveWorker, message: BindRequest, timeout: float) -> dict[str, Refused | Failed]:
        return unpack(self._call(worker, timeout + 1, "bind", message=pack(message)), dict[str, Refused | Failed])

    def finish(self, worker: LiveWorker, placed: Mapping[str, bool], timeout: float) -> None:
        self._call(worker, timeout, "finish", placed=dict(placed))

    def metrics(self, worker: LiveWorker, timeout: float) -> list[protocol.MetricFamily]:
        return protocol.decode_metric_families(self._call(worker, timeout, "metrics"))

    def probe(self) -> None:
        """Raise Unreachable unless the broker accepts a message. No other process has to reply."""
        with translate_errors("broker"):
            self._routers.cast({}, "ping")

    def _call(self, worker: LiveWorker, timeout: float, method: str, **arguments: object) -> Any:
        topic = protocol.shard_topic(self._topic, worker.shard)
        monitor = protocol.CALL_MONITOR_SECONDS if timeout > protocol.CALL_MONITOR_SECONDS else None
        client = self._client.prepare(topic=topic, server=worker.name, timeout=timeout, call_monitor_timeout=monitor)
        with translate_errors("worker"):
            return client.call({}, method, **arguments)


class _NamespacedEndpoint(Endpoint):
    target = oslo_messaging.Target(namespace=protocol.NAMESPACE, version=protocol.VERSION)


class Frontend(Protocol):
    """The RPC endpoints of another system, such as Nova, that the router serves on the same topic."""

    @property
    def endpoints(self) -> list[object]: ...

    def close(self) -> None:
        """Release resources. The router calls this after it has answered its last call."""


class RouterService:
    """A running router. It serves until `stop`, and consumes no message before `open_frontend` has returned."""

    def __init__(
        self, transport: Any, ledger: Ledger, settings: Settings, open_frontend: Callable[[Router], Frontend]
    ) -> None:
        topic = settings.router.topic
        self._settings, workers = settings, RpcWorkerClient(transport, topic, ledger.workers)
        self._router = Router(settings.router, ledger, workers)
        # The server listens on TOPIC.NAME, and a shard on TOPIC.SHARD. No shard name has "@", so the two never clash.
        name = f"router@{settings.host}"
        with ExitStack() as on_failure:
            on_failure.callback(self._router.close)
            self._monitoring = Monitoring(ledger, workers, self._router.metrics, lambda: self._settings)
            on_failure.callback(self._monitoring.close)
            self._frontend = open_frontend(self._router)
            self._queue_resources = ExitStack()
            on_failure.push(self._queue_resources)
            wake_queue = self._start_queue(transport, ledger) if settings.nova is None else lambda: None
            on_failure.pop_all()
        endpoint = _NamespacedEndpoint(
            self._router, ledger, lambda: self._settings.rules, waits_for_database=True, on_submit=wake_queue
        )
        # With Nova, register as the preferred consumer, so that this router gets every call. Otherwise boots would
        # fail while nova-scheduler stops, because a stopping nova-scheduler drops the calls that it receives.
        role: Final = "preferred" if settings.nova else "peer"
        self._server = start_server(transport, topic, name, [endpoint, *self._frontend.endpoints], _THREADS, role)
        self._monitoring.set_serving(True)
        LOG.info("Serving the topic %s as %s", topic, name)

    def reconfigure(self, settings: Settings) -> None:
        self._router.reconfigure(settings.router)
        self._settings = settings

    def stop(self) -> None:
        """Stop consuming, and finish the calls in progress."""
        self._monitoring.set_serving(False)
        self._server.stop()
        self._server.wait()
        self._queue_resources.close()
        self._frontend.close()
        self._monitoring.close()
        self._router.close()

    def _start_queue(self, transport: Any, ledger: Ledger) -> Callable[[], None]:
        notifier = self._queue_resources.enter_context(closing(Notifier(transport.conf, self._settings.host)))
        queue = QueueService(self._router, ledger, lambda: self._settings, notifier.send)
        return self._queue_resources.enter_context(closing(queue)).wake
