"""The router service: serves the RPC API on the message broker, and calls workers through it."""

import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Protocol

import oslo_messaging

from shardsched.concurrency.periodic import PeriodicTasks
from shardsched.conf.settings import Settings
from shardsched.db.ledger import Ledger
from shardsched.db.services.worker_registrations import LiveWorker, LiveWorkers
from shardsched.model.decision import Failed, Refused, ShardTrial
from shardsched.model.errors import InvalidInput
from shardsched.model.queue.proposals import BindRequest, ProposeRequest, ProposeResponse
from shardsched.model.reports.readiness import Readiness, ReadinessCheck, RouterState
from shardsched.model.requests.request import Request
from shardsched.router.broker_endpoint import BrokerEndpoint
from shardsched.router.load.collector import LoadCollector
from shardsched.router.queue.notifier import Notifier
from shardsched.router.queue.service import QueueService
from shardsched.router.readiness.monitor import ReadinessMonitor
from shardsched.router.readiness.shards import shard_check
from shardsched.router.readiness.shared_queue import QueueSubscription
from shardsched.router.router import Router
from shardsched.router.status.collector import NameLookup
from shardsched.router.status.monitoring import Monitoring
from shardsched.rpc import protocol
from shardsched.rpc.large_messages import call_with_parts
from shardsched.rpc.server import start_server
from shardsched.rpc.transport import translate_errors

LOG = logging.getLogger(__name__)

# A call occupies a thread until it is answered. `max_calls_per_shard` keeps any one shard from taking every thread.
_THREADS = 8192
_READINESS_SECONDS = 0.1  # How often a router in Nova mode decides whether to join or leave the topic.


class RpcWorkerClient:
    """Makes the router's calls to workers over the broker."""

    def __init__(self, transport: Any, topic: str, router_name: str, ledger: Ledger) -> None:
        self._topic, self._registrations, self._parts = topic, ledger.workers, ledger.message_parts
        target = oslo_messaging.Target(namespace=protocol.WORKER_NAMESPACE, version=protocol.WORKER_VERSION)
        self._client = oslo_messaging.get_rpc_client(transport, target, retry=0)
        self._own_queue = self._client.prepare(
            topic=topic, server=router_name, namespace=protocol.NAMESPACE, version=protocol.VERSION
        )

    def list_workers(self, needed_shards: Collection[str]) -> LiveWorkers:
        return self._registrations.list_live()

    def schedule(self, worker: LiveWorker, batch: protocol.BatchRequest, timeout: float) -> protocol.BatchResponse:
        return protocol.decode_batch_response(self._call(worker, timeout, "schedule", batch=protocol.encode(batch)))

    def collect(self, worker: LiveWorker, job_ids: Sequence[str], timeout: float) -> protocol.BatchResponse:
        """Fetch the decisions of deferred requests. The worker defers a request that must wait for a slow plugin."""
        # The worker waits up to `timeout` before it replies. Wait a second longer, so that a slow plugin is not
        # mistaken for a worker that is down.
        reply = self._call(worker, timeout + 1, "collect", job_ids=list(job_ids), seconds=timeout)
        return protocol.decode_batch_response(reply)

    def explain(
        self, worker: LiveWorker, request: Request, timeout: float, host: str | None = None
    ) -> ShardTrial | Failed:
        # A worker of an earlier release does not take `host`.
        arguments = {} if host is None else {"host": host}
        reply = self._call(worker, timeout, "explain", request=protocol.encode(request), **arguments)
        trial: ShardTrial | Failed = protocol.decode_trial(reply)
        return trial

    def propose(self, worker: LiveWorker, message: ProposeRequest, timeout: float) -> ProposeResponse:
        reply = self._call(worker, timeout, "propose", message=protocol.encode(message))
        return protocol.decode_propose_response(reply)

    def bind(self, worker: LiveWorker, message: BindRequest, timeout: float) -> dict[str, Refused | Failed]:
        return protocol.decode_bind_failures(self._call(worker, timeout + 1, "bind", message=protocol.encode(message)))

    def finish(self, worker: LiveWorker, placed: Mapping[str, bool], timeout: float) -> None:
        """Tell the worker which of its proposals for queued requests were placed, and which were not."""
        self._call(worker, timeout, "finish", placed=dict(placed))

    def metrics(self, worker: LiveWorker, timeout: float) -> list[protocol.MetricFamily]:
        return protocol.decode_metric_families(self._call(worker, timeout, "metrics"))

    def probe(self) -> None:
        """Raise Unreachable unless the broker accepts a message. No other process has to reply."""
        with translate_errors("broker"):
            self._own_queue.cast({}, "ping")

    def _call(self, worker: LiveWorker, timeout: float, method: str, **arguments: object) -> Any:
        topic = protocol.shard_topic(self._topic, worker.shard)
        # During a long call, oslo.messaging's call monitor expects heartbeats, so that a dead worker is noticed early.
        monitor = protocol.CALL_MONITOR_SECONDS if timeout > protocol.CALL_MONITOR_SECONDS else None
        client = self._client.prepare(topic=topic, server=worker.name, timeout=timeout, call_monitor_timeout=monitor)

        def send(sent_arguments: dict[str, Any]) -> Any:
            with translate_errors("worker"):
                return client.call({protocol.PARTS_KEY: True}, method, **sent_arguments)

        return call_with_parts(self._parts, send, arguments)


class Frontend(Protocol):
    """The RPC endpoints of another system, such as Nova. The router serves them on the same topic as its own API."""

    @property
    def endpoints(self) -> list[object]: ...

    @property
    def checks(self) -> Sequence[ReadinessCheck]:
        """The readiness checks of the other services that the endpoints need, such as Placement."""

    @property
    def name_lookup(self) -> NameLookup | None:
        """The lookup of instances' display names, or None if the other system's instances have only ids."""

    def may_step_back(self) -> bool:
        """Return whether the other system's scheduler may take the calls while this router cannot answer them."""

    def prepare_to_stop(self) -> None:
        """End any wait that would only delay the router's shutdown."""

    def close(self) -> None:
        """Release resources. The router calls this after it has answered its last call."""


FrontendFactory = Callable[[Router, Callable[[], Settings]], Frontend]


class RouterService:
    """A running router. It serves until `stop`, and consumes no message before `open_frontend` has returned."""

    def __init__(self, transport: Any, ledger: Ledger, settings: Settings, open_frontend: FrontendFactory) -> None:
        # A router listens on TOPIC.router@HOST, and workers on TOPIC.SHARD. No shard name has "@", so they never clash.
        topic, name = settings.router.topic, f"router@{settings.host}"
        self._settings, workers = settings, RpcWorkerClient(transport, topic, name, ledger)
        self._router = Router(settings.router, ledger, workers)
        self._state = RouterState.STARTING
        self._tasks = PeriodicTasks()
        with ExitStack() as resources:
            resources.callback(self._router.close)
            self._frontend = resources.enter_context(closing(open_frontend(self._router, lambda: self._settings)))
            checks = [shard_check(ledger, lambda: self._settings.router.routes), *self._frontend.checks]
            self._checks = resources.enter_context(closing(ReadinessMonitor(checks)))
            metrics, name_lookup = self._router.metrics, self._frontend.name_lookup
            monitoring = Monitoring(ledger, workers, metrics, lambda: self._settings, self._readiness, name_lookup)
            resources.callback(monitoring.close)
            resources.enter_context(closing(LoadCollector(ledger.loads, lambda: self._settings.router.load)))
            wake_queue = self._start_queue(transport, ledger, resources) if settings.nova is None else lambda: None
            self._resources = resources.pop_all()
        endpoint = BrokerEndpoint(
            self._router, ledger, lambda: self._settings.rules, waits_for_database=True, on_submit=wake_queue
        )
        endpoints, parts = [endpoint, *self._frontend.endpoints], ledger.message_parts
        if settings.nova:
            # Deployment tools check nova-scheduler's health on TOPIC.HOST, so the router listens there too.
            names = [name, settings.host]
            self._server = start_server(transport, topic, names, endpoints, _THREADS, role="standby", parts=parts)
            # The router shares the topic with nova-scheduler, and joins or leaves it as its readiness changes.
            join_or_leave = partial(
                self._join_or_leave_topic, QueueSubscription(topic, name, self._server.set_priority)
            )
            self._tasks.start("join or leave the topic", _READINESS_SECONDS, join_or_leave)
        else:
            self._server = start_server(transport, topic, [name], endpoints, _THREADS, parts=parts)
            self._state = RouterState.SERVING
            LOG.info("Serving the topic %s as %s", topic, name)

    def reconfigure(self, settings: Settings) -> None:
        self._router.reconfigure(settings.router)
        self._settings = settings

    def stop(self) -> None:
        """Stop consuming, and finish the calls in progress."""
        self._tasks.stop()
        self._state = RouterState.STOPPING
        self._server.stop()
        self._frontend.prepare_to_stop()
        self._server.wait()
        self._resources.close()

    def _readiness(self) -> Readiness:
        return Readiness(self._state, self._checks.problems())

    def _join_or_leave_topic(self, rpc_queue: QueueSubscription) -> None:
        problems, step_back_after = self._checks.problems(), self._settings.router.step_back_after
        rpc_queue.update(problems, time.monotonic(), step_back_after, may_step_back=self._frontend.may_step_back())
        self._state = rpc_queue.state

    def _start_queue(self, transport: Any, ledger: Ledger, resources: ExitStack) -> Callable[[], None]:
        """Start the service that places queued requests, and return a function that wakes it after a submission."""
        try:
            notify = resources.enter_context(closing(Notifier(transport.conf, self._settings.host))).send
        except InvalidInput as error:
            LOG.error("Running without notifications: %s", error)
            notify = None
        queue = QueueService(self._router, ledger, lambda: self._settings, notify)
        return resources.enter_context(closing(queue)).wake
