"""Wakes the `nova sync` processes over the broker when a router requests a pass (a round of copying Nova's state).

The request itself is stored in the database, which each sync also polls. A lost message therefore only delays the pass.
A router waits for a pass before it refuses a request, so a delayed pass also delays that refusal.
"""

import logging
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

import oslo_messaging

from shardsched.concurrency.threads import run_in_thread
from shardsched.model.errors import SchedulerError
from shardsched.rpc.server import start_server
from shardsched.rpc.transport import translate_errors

LOG = logging.getLogger(__name__)

_STOP_TIMEOUT_SECONDS = 2.0


class SyncWakeupClient:
    def __init__(self, transport: Any, router_topic: str) -> None:
        # The message goes to every sync, because a router does not know which of them is active.
        target = oslo_messaging.Target(topic=_sync_topic(router_topic), fanout=True)
        self._client = oslo_messaging.get_rpc_client(transport, target, retry=0)

    def wake_syncs(self) -> None:
        try:
            with translate_errors("sync"):
                self._client.cast({}, "wake")
        except SchedulerError as error:
            LOG.debug("Cannot wake the sync: %s", error)


class _SyncWakeupEndpoint:
    def __init__(self, on_wakeup: Callable[[], None]) -> None:
        self._on_wakeup = on_wakeup

    def wake(self, _context: object) -> None:
        self._on_wakeup()


class SyncWakeupServer:
    """The RPC server of a sync process. It calls `on_wakeup` whenever a router says that it has requested a pass.

    The server starts and stops in other threads, because both steps block while the broker is down, and the sync must
    work without the broker.
    """

    def __init__(self, transport: Any, router_topic: str, host: str, on_wakeup: Callable[[], None]) -> None:
        def start() -> Any:
            try:
                return start_server(transport, _sync_topic(router_topic), [host], [_SyncWakeupEndpoint(on_wakeup)], 1)
            except Exception as error:
                LOG.warning("Refusals will be slower, because routers cannot wake this sync: %s", error)
                return None

        self._starting = run_in_thread(start)

    def stop(self) -> None:
        def stop_server() -> None:
            if server := self._starting.result():
                server.stop()
                server.wait()

        wait([run_in_thread(stop_server)], _STOP_TIMEOUT_SECONDS)


def _sync_topic(router_topic: str) -> str:
    # With a dot instead of the underscore, this would be the topic of a shard named "sync".
    return f"{router_topic}_sync"
