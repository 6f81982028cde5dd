import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.deployments import host
from shardsched.model import plugins


@pytest.fixture
def using(monkeypatch, deploy):
    """Deploys hosts a and b, with 4 VCPU each. The given classes are the plugins of the profile `slow`."""

    def make(*classes, kind=plugins.PLUGINS, config="", database_url=None):
        for each in classes:
            monkeypatch.setitem(plugins.installed(kind).classes, each.__name__, each)
        option = {plugins.PLUGINS: "plugins", plugins.DRIVERS: "driver"}[kind]
        listed = f"[profile:slow]\n{option} = {', '.join(each.__name__ for each in classes)}\n" if classes else ""
        cloud = deploy(database_url, config=listed + config)
        cloud.client.report({"hosts": [host("a", vcpu=4, labels={"rack": "r1"}), host("b", vcpu=4)]})
        cloud.used = lambda: sum(row.used["VCPU"] for row in cloud.ledger.hosts().items)
        cloud.background = cloud.enter_context(ThreadPoolExecutor(8)).submit
        cloud.begin = lambda sent: cloud.background(cloud.client.schedule, sent)
        return cloud

    return make


class Gate:
    """A barrier in a plugin, at which requests wait until the test opens it."""

    def __init__(self):
        self.arrived, self._open = [], threading.Event()
        self.open = self._open.set

    def pass_through(self, name):
        self.arrived.append(name)
        assert self._open.wait(60)


@pytest.fixture
def gate(using):
    gate = Gate()
    yield gate
    gate.open()
