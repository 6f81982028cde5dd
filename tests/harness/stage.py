"""A deployment whose processes can be held in mid-request, and a steady load to put on it."""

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
TroubleFilter = trouble_plugins:TroubleFilter
[shardsched.weighers]
TroubleWeigher = trouble_plugins:TroubleWeigher
[shardsched.plugins]
TroubleBind = trouble_plugins:TroubleBind
[shardsched.matchers]
trouble = trouble_plugins:TroubleMatcher
"""
_PLUGINS_ON = """
[filter_scheduler]
enabled_filters = TroubleFilter
weight_classes = all_weighers, TroubleWeigher
[profile:binding]
plugins = TroubleBind
[route:trouble]
trouble = yes
shard = default
"""
ROOMY = 1_000_000


def routes(**fallbacks):
    """Configuration that sends each flavor to the shard of its name. A `[router]` option can follow it."""
    sections = [
        f"[route:{name}]\nflavor = {name}\nshard = {name}\nfallback = {fallback or ''}\n"
        for name, fallback in fallbacks.items()
    ]
    return f"{''.join(sections)}[router]\nroutes = {', '.join(fallbacks)}\n"


def fleet(*shards):
    """Two hosts in each shard, NAME-1 and NAME-2, that never fill."""
    names = {name: [f"{name}-1", f"{name}-2"] for name in shards}
    return {
        "hosts": [host(each, vcpu=ROOMY) for pair in names.values() for each in pair],
        "aggregates": [shard(name, pair) for name, pair in names.items()],
    }


def to(flavor, *instances, **fields):
    return request(*instances, flavor={"name": flavor}, **fields)


class Stage(Deployment):
    """Its services, though not this process, have the plugins of `trouble_plugins` installed and enabled."""

    def __init__(self, folder, database_url, transport_url, config=""):
        site = folder / "site"
        self._gates, about = site / "gates", site / "trouble-1.dist-info"
        self._gates.mkdir(parents=True)
        about.mkdir()
        (about / "METADATA").write_text("Metadata-Version: 2.1\nName: trouble\nVersion: 1\n")
        (about / "entry_points.txt").write_text(_ENTRY_POINTS)
        shutil.copy(Path(__file__).with_name("trouble_plugins.py"), site)
        super().__init__(folder, database_url, transport_url, config)
        self._usual_config, self._kept = config, {}
        self.background = ThreadPoolExecutor(256).submit

    def configure(self, config):
        super().configure(config)
        self._config = config
        listed = ", ".join(["trouble", *(route.name for route in self.loaded.settings.router.routes)])
        (self.site / "plugins.conf").write_text(f"{_PLUGINS_ON}[router]\nroutes = {listed}\n")

    def arguments(self, *arguments):
        return super().arguments("--config-file", str(self.site / "plugins.conf"), *arguments)

    def reset(self, routers=1, **workers):
        """Undo what the last story did, and have so many routers, and workers for each shard, serving."""
        self.open_gates()
        for process in self.running():
            process.send_signal(signal.SIGCONT)
        if self._config != self._usual_config:
            self.reload(self._usual_config)
        for name, count in {"router": routers, **workers}.items():
            command = ("router",) if name == "router" else ("worker", "--shard", name)
            self._kept[name] = self.running(name) + [self.start(*command) for _ in self._missing(name, count)]
        for process in self.running():
            self.wait_for_log(process, "Serving the ")
        wait_until(lambda: all(len(self.live_workers(name)) == count for name, count in workers.items()), "the workers")

    def _missing(self, name, count):
        return range(count - len(self.running(name)))

    def running(self, *names):
        """The processes that `reset` keeps: "router", those of some shards, or all."""
        return [process for name in names or self._kept for process in self._kept.get(name, ()) if not _ended(process)]

    def reload(self, config, processes=None):
        self.configure(config)
        self.hang_up(processes or self.running(), "Reloaded the configuration")

    def hang_up(self, processes, text, times=1):
        """Send SIGHUP, and wait until each process has logged the text so many more times."""
        wanted = {process: process.log.read_text().count(text) + times for process in processes}
        for process in processes:
            process.send_signal(signal.SIGHUP)
        wait_until(lambda: all(each.log.read_text().count(text) >= count for each, count in wanted.items()), repr(text))

    def hold(self, asked, plugin="filter"):
        """Send a request, and return its future and the id of the process that is now stuck with it in a plugin."""
        gate = self.gate(asked["instances"][0], plugin)
        return self.background(self.client.schedule, asked), self.held_at(gate)

    def gate(self, instance, plugin="filter"):
        gate = self._gates / f"{instance}.{plugin}"
        gate.touch()
        return gate

    def held_at(self, gate):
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
    """Callers that ask for `make(instance)` all through a `with` block. Each answer must be a placement that lasts."""

    _numbers = itertools.count()

    def __init__(self, cloud, make, callers=4):
        self._cloud, self._make, self._callers = cloud, make, callers
        self._stopping = threading.Event()
        self.decisions = []

    def __enter__(self):
        self._pool = ThreadPoolExecutor(self._callers)
        self._calls = [self._pool.submit(self._call) for _ in range(self._callers)]
        self.go_on()
        return self

    def go_on(self, count=20):
        """Wait for so many more answers, and return the last, whose request was sent after this began."""
        wanted = len(self.decisions) + count
        wait_until(lambda: len(self.decisions) >= wanted or any(call.done() for call in self._calls), "answers", 100)
        for call in self._calls:
            if call.done():
                call.result()
        return self.decisions[-1]

    def __exit__(self, kind, *_):
        try:
            if kind is None:
                self.go_on()
        finally:
            self._stopping.set()
            self._pool.shutdown(wait=kind is None)
        if kind is None:
            for call in self._calls:
                call.result()
            assert [decision for decision in self.decisions if not isinstance(decision, Placed)] == []
            told = {each.instance: each.host for decision in self.decisions for each in decision.placements}
            assert told.items() <= self._cloud.placed().items()

    def _call(self):
        while not self._stopping.wait(0.02):
            self.decisions.append(self._cloud.client.schedule(self._make(f"load-{next(self._numbers)}")))
