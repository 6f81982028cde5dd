"""A deployment whose processes can be paused in the middle of a request, and a steady load to run on it."""

import itertools
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.deployments import Deployment, host, request, shard, wait_until
from shardsched.api import Placed

_ENTRY_POINTS = """
[shardsched.filters]
FaultFilter = fault_plugins:FaultFilter
[shardsched.weighers]
FaultWeigher = fault_plugins:FaultWeigher
[shardsched.plugins]
FaultBind = fault_plugins:FaultBind
[shardsched.matchers]
faults = fault_plugins:FaultMatcher
"""
_PLUGINS_ON = """
[filter_scheduler]
enabled_filters = FaultFilter
weight_classes = all_weighers, FaultWeigher
[profile:binding]
plugins = FaultBind
[route:faults]
faults = yes
shard = default
"""
HUGE_VCPU = 1_000_000


def routes(**fallbacks):
    """Return configuration that routes each flavor to the shard of the same name. `[router]` options may follow it."""
    sections = [
        f"[route:{name}]\nflavor = {name}\nshard = {name}\nfallback = {fallback or ''}\n"
        for name, fallback in fallbacks.items()
    ]
    return f"{''.join(sections)}[router]\nroutes = {', '.join(fallbacks)}\n"


def fleet(*shards):
    """Return an inventory with two very large hosts in each shard, named SHARD-1 and SHARD-2."""
    names = {name: [f"{name}-1", f"{name}-2"] for name in shards}
    return {
        "hosts": [host(each, vcpu=HUGE_VCPU) for pair in names.values() for each in pair],
        "aggregates": [shard(name, pair) for name, pair in names.items()],
    }


def flavor_request(flavor, *instances, **fields):
    return request(*instances, flavor={"name": flavor}, **fields)


class PausableDeployment(Deployment):
    """A deployment whose services have the plugins of `fault_plugins` installed and enabled."""

    def __init__(self, folder, database_url, transport_url, config=""):
        site = folder / "site"
        self._gates, about = site / "gates", site / "faults-1.dist-info"
        self._gates.mkdir(parents=True)
        about.mkdir()
        (about / "METADATA").write_text("Metadata-Version: 2.1\nName: faults\nVersion: 1\n")
        (about / "entry_points.txt").write_text(_ENTRY_POINTS)
        shutil.copy(Path(__file__).with_name("fault_plugins.py"), site)
        super().__init__(folder, database_url, transport_url, config)
        self._default_config, self._managed = config, {}
        self.background = ThreadPoolExecutor(256).submit

    def configure(self, config):
        super().configure(config)
        self._config = config
        listed = ", ".join(["faults", *(route.name for route in self.loaded.settings.router.routes)])
        (self.site / "plugins.conf").write_text(f"{_PLUGINS_ON}[router]\nroutes = {listed}\n")

    def arguments(self, *arguments):
        return super().arguments("--config-file", str(self.site / "plugins.conf"), *arguments)

    def reset(self, routers=1, **workers):
        """Undo the previous test's changes, and ensure that the given numbers of routers and workers are serving."""
        self.open_gates()
        for process in self.running():
            process.send_signal(signal.SIGCONT)
        if self._config != self._default_config:
            self.reload(self._default_config)
        for name, count in {"router": routers, **workers}.items():
            command = ("router",) if name == "router" else ("worker", "--shard", name)
            self._managed[name] = self.running(name) + [self.start(*command) for _ in self._missing(name, count)]
        for process in self.running():
            self.wait_for_log(process, "Serving the ")
        wait_until(lambda: all(len(self.live_workers(name)) == count for name, count in workers.items()), "the workers")

    def _missing(self, name, count):
        return range(count - len(self.running(name)))

    def running(self, *names):
        """Return the live processes that `reset` manages. `names` are "router" or shard names, and default to all."""
        return [
            process for name in names or self._managed for process in self._managed.get(name, ()) if not _ended(process)
        ]

    def reload(self, config, processes=None):
        self.configure(config)
        self.send_sighup(processes or self.running(), "Reloaded the configuration")

    def send_sighup(self, processes, text, times=1):
        """Send SIGHUP, and wait until each process has logged the text `times` more times."""
        wanted = {process: process.log.read_text().count(text) + times for process in processes}
        for process in processes:
            process.send_signal(signal.SIGHUP)
        wait_until(lambda: all(each.log.read_text().count(text) >= count for each, count in wanted.items()), repr(text))

    def block_request(self, sent, plugin="filter"):
        """Send a request that blocks in a plugin. Return its future and the id of the blocked process."""
        gate = self.gate(sent["instances"][0], plugin)
        return self.background(self.client.schedule, sent), self.wait_until_blocked(gate)

    def gate(self, instance, plugin="filter"):
        gate = self._gates / f"{instance}.{plugin}"
        gate.touch()
        return gate

    def wait_until_blocked(self, gate):
        [held] = wait_until(lambda: list(self._gates.glob(f"{gate.name}.*")), f"a process to reach {gate.name}")
        return int(held.suffix[1:])

    def process(self, pid):
        return next(process for process in self.processes if process.pid == pid)

    def open_gates(self):
        for gate in self._gates.iterdir():
            gate.unlink()


def _ended(process):
    return process.poll() is not None


class SteadyLoad:
    """Callers that schedule `make(instance)` throughout a `with` block.

    Every request must be placed and stay placed.
    """

    _numbers = itertools.count()

    def __init__(self, cloud, make, callers=4):
        self._cloud, self._make, self._callers = cloud, make, callers
        self._stopping = threading.Event()
        self.decisions = []

    def __enter__(self):
        self._pool = ThreadPoolExecutor(self._callers)
        self._calls = [self._pool.submit(self._call) for _ in range(self._callers)]
        self.wait_for_replies()
        return self

    def wait_for_replies(self, count=20):
        """Wait for `count` more replies and return the last, whose request was sent after this call began."""
        wanted = len(self.decisions) + count
        wait_until(lambda: len(self.decisions) >= wanted or any(call.done() for call in self._calls), "answers", 100)
        for call in self._calls:
            if call.done():
                call.result()
        return self.decisions[-1]

    def __exit__(self, kind, *_):
        try:
            if kind is None:
                self.wait_for_replies()
        finally:
            self._stopping.set()
            self._pool.shutdown(wait=kind is None)
        if kind is None:
            for call in self._calls:
                call.result()
            assert [decision for decision in self.decisions if not isinstance(decision, Placed)] == []
            reported = {each.instance: each.host for decision in self.decisions for each in decision.placements}
            assert reported.items() <= self._cloud.placed().items()

    def _call(self):
        while not self._stopping.wait(0.02):
            self.decisions.append(self._cloud.client.schedule(self._make(f"load-{next(self._numbers)}")))
