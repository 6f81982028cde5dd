"""Requests that differ only in their labels share prepared filters, unless a plugin could tell them apart."""

import numpy as np

from shardsched.api import Request, Resource
from shardsched.constraints.registry import CONSTRAINTS
from shardsched.engine.framework.cycle import Engine
from shardsched.engine.framework.profile import Framework
from shardsched.engine.plugins.base import Filter
from shardsched.engine.table.host_table import HostTable
from shardsched.model import plugins
from shardsched.model.hosts.fleet import Node, NodeUsage, ShardDelta
from shardsched.model.hosts.plan import Plan
from shardsched.model.plugins import Rules
from shardsched.model.requests.request import Affinity

RULES = Rules(filters=(), weighers=(), options={})


def make_engine(framework):
    hosts = HostTable()
    hosts.apply(ShardDelta((Node(1, "only", {"VCPU": Resource(8)}),), {1: NodeUsage()}))
    return hosts, Engine("s", hosts, framework)


def fits(engine, app):
    request = Request((app,), {"VCPU": 1}, labels={"app": app}, anti_affinity=(Affinity(f"app={app}"),))
    return isinstance(engine.decide(request), Plan)


def test_applications_share_prepared_filters_and_each_keeps_its_own_rule():
    hosts, engine = make_engine(Framework(RULES, CONSTRAINTS))
    assert [fits(engine, app) for app in ("web", "db", "db", "web", "cache")] == [True, True, False, False, True]
    assert len(hosts.shape_cache) == 1


class OnlyWeb(Filter):
    reads_use = False

    def passes(self, hosts, request):
        return np.full(len(hosts), request.labels["app"] == "web")


def test_an_external_filter_is_prepared_for_each_set_of_labels(monkeypatch):
    monkeypatch.setitem(plugins.installed(plugins.FILTERS).classes, "OnlyWeb", OnlyWeb)
    _, engine = make_engine(Framework(Rules(filters=("OnlyWeb",), weighers=(), options={}), CONSTRAINTS))
    assert [fits(engine, app) for app in ("web", "db")] == [True, False]
