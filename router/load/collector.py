"""Copies hosts' measured load from Prometheus to the database, in a background thread that no request waits for."""

import math
import time
from collections.abc import Callable
from typing import Final

from shardsched.concurrency.periodic import PeriodicTasks
from shardsched.db.inventory.loads import LoadStore
from shardsched.model import limits
from shardsched.model.errors import quoted
from shardsched.model.hosts.load import HostLoadSettings, HostSample, InstanceSample
from shardsched.router.load import prometheus
from shardsched.router.load.host_names import match_hosts
from shardsched.router.load.prometheus import QueryFailed

_BYTES_PER_MB: Final = 2**20
# The settings are read again this often, so that a reload takes effect.
_SETTINGS_CHECK_SECONDS: Final = 0.25


class LoadCollector:
    """Polls Prometheus. Every router does so, and skips the hosts whose samples another router has just stored."""

    def __init__(self, loads: LoadStore, settings: Callable[[], HostLoadSettings]) -> None:
        self._loads, self._settings = loads, settings
        self._last_poll_at = -math.inf
        self._tasks = PeriodicTasks()
        self._tasks.start("read load from Prometheus", _SETTINGS_CHECK_SECONDS, self._collect_if_due)

    def close(self) -> None:
        # A query that hangs must not delay the router's shutdown.
        self._tasks.stop(timeout=1)

    def _collect_if_due(self) -> None:
        settings = self._settings()
        if settings.prometheus_url and time.monotonic() >= self._last_poll_at + settings.interval:
            self._last_poll_at = time.monotonic()
            collect(self._loads, settings)


def collect(loads: LoadStore, settings: HostLoadSettings) -> None:
    """Store a sample of each host. Raises QueryFailed.

    If the host queries succeed and an instance query fails, the hosts' samples are stored before the error is raised.
    """
    if not (nodes := loads.node_names()):
        return
    cpus = _query(settings, "host_cpu_query", "nodename")
    memory = _query(settings, "host_memory_query", "nodename", _BYTES_PER_MB)
    nodenames = cpus.keys() & memory.keys()
    if not nodenames:
        raise QueryFailed("host_cpu_query and host_memory_query return no host in common")
    if not (matches := match_hosts(nodes, nodenames)):
        example_nodename, example_host = quoted(min(nodenames)), quoted(nodes[0][0])
        examples = f"one nodename is {example_nodename}, and one host is {example_host}"
        raise QueryFailed(f"no nodename from Prometheus matches a host's name; {examples}")
    instance_cpus: dict[str, float] = {}
    instance_memory: dict[str, float] = {}
    try:
        instance_cpus = _query(settings, "instance_cpu_query", "instance_id")
        instance_memory = _query(settings, "instance_memory_query", "instance_id", _BYTES_PER_MB)
    finally:
        # Every host's sample gets the measurements of all instances. The database knows which ones are on the host.
        names = instance_cpus.keys() | instance_memory.keys()
        instances = {name: InstanceSample(instance_cpus.get(name), instance_memory.get(name)) for name in names}
        samples = [HostSample(host, cpus[name], memory[name], instances) for host, name in matches.items()]
        loads.store_samples(samples, settings)


def _query(settings: HostLoadSettings, option: str, label: str, unit: int = 1) -> dict[str, float]:
    """Run the query in the setting `[load] <option>`. Return the results divided by `unit`, keyed by `label`."""
    assert settings.prometheus_url
    if not (expression := getattr(settings, option)):
        return {}
    try:
        values = prometheus.query(settings.prometheus_url, settings.prometheus_ca_file, expression, label)
    except QueryFailed as error:
        raise QueryFailed(f"[load] {option} failed: {error}") from None
    return {name: round(min(value / unit, limits.AMOUNT), 3) for name, value in values.items()}
