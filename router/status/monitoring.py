"""A router service's monitoring: its entry in the list of processes, and its HTTP listener if one is configured."""

from collections.abc import Callable

from shardsched.conf import summaries
from shardsched.conf.settings import Settings
from shardsched.db.ledger import Ledger
from shardsched.db.services.processes import ProcessHeartbeat, ProcessInfo
from shardsched.model.reports.readiness import Readiness
from shardsched.router.status.collector import BrokerCalls, NameLookup, StatusCollector
from shardsched.router.status.http_server import Listener
from shardsched.router.status.metrics import RouterMetrics
from shardsched.router.status.warnings import route_shards


class Monitoring:
    def __init__(
        self,
        ledger: Ledger,
        broker: BrokerCalls,
        metrics: RouterMetrics,
        settings: Callable[[], Settings],
        readiness: Callable[[], Readiness],
        name_lookup: NameLookup | None,
    ) -> None:
        self._settings, self._metrics, self._readiness = settings, metrics, readiness
        collector = StatusCollector(ledger, broker, settings, readiness, name_lookup)
        address = settings().status_listen
        self._listener = Listener(address, collector, metrics) if address else None
        self._heartbeat = ProcessHeartbeat(ledger.processes, self._describe_process)

    def close(self) -> None:
        if self._listener:
            self._listener.close()
        self._heartbeat.close()

    def _describe_process(self) -> ProcessInfo:
        settings = self._settings()
        routes = route_shards(settings.router.routes)
        # A configuration reload may add a shard to a route. This method runs at every heartbeat, so it is also used to
        # create the metrics of such shards.
        for shards in routes.values():
            for shard in shards:
                self._metrics.add_shard(shard)
        options = summaries.router_settings(settings.router)
        return ProcessInfo("router", settings.host, options, routes=routes, readiness=self._readiness())
