"""What a router service shows of itself: its entry among the processes, and its listener if it has one."""

from collections.abc import Callable

from shardsched.conf import summaries
from shardsched.conf.settings import Settings
from shardsched.db.ledger import Ledger
from shardsched.db.services.processes import ProcessHeartbeat, ProcessInfo
from shardsched.router.status.collector import Broker, StatusCollector
from shardsched.router.status.http_server import Listener
from shardsched.router.status.metrics import RouterMetrics
from shardsched.router.status.warnings import destinations


class Monitoring:
    """`settings` gives the present ones. Until `set_serving`, the router reports itself as not healthy."""

    def __init__(
        self, ledger: Ledger, broker: Broker, metrics: RouterMetrics, settings: Callable[[], Settings]
    ) -> None:
        self._settings, self._metrics = settings, metrics
        self._observer = StatusCollector(ledger, broker, settings)
        address = settings().status_listen
        self._listener = Listener(address, self._observer, metrics) if address else None
        self._presence = ProcessHeartbeat(ledger.processes, self._profile)

    def set_serving(self, is_serving: bool) -> None:
        self._observer.is_serving = is_serving

    def close(self) -> None:
        if self._listener:
            self._listener.close()
        self._presence.close()

    def _profile(self) -> ProcessInfo:
        settings = self._settings()
        routes = destinations(settings.router.routes)
        for shards in routes.values():
            for shard in shards:
                self._metrics.expect(shard)
        return ProcessInfo("router", settings.host, summaries.of_router(settings.router), routes=routes)
