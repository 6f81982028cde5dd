"""Example plugins for shardsched. docs/plugins.md walks through them."""

from prometheus_client import Counter

from shardsched.api import Option, Placed
from shardsched.engine import HostFilter, Plugin, Weigher
from shardsched.router import Matcher


class RackFilter(HostFilter):
    """Keeps a request with the hint `rack` in that rack."""

    reads_use = False  # The filter does not read usage, so its result is cached for each request shape.

    def applies(self, request):
        return "rack" in request.hints

    def accepts(self, host, request):
        return host.labels.get("rack") == request.hints["rack"]


class CoolWeigher(Weigher):
    """Prefers the hosts whose label `celsius` is lowest."""

    multiplier_option = "cool_weight_multiplier"
    options = (Option(multiplier_option, float, 1.0, "How much a cool host counts."),)

    def weigh(self, hosts, request):
        return hosts.column(CoolWeigher, lambda node: -float(node.labels.get("celsius", 25)))


class MinInstancesMatcher(Matcher):
    """Matches a request that has at least the configured number of instances."""

    def __init__(self, values):
        self.minimum = int(values[0])

    def matches(self, request):
        return len(request.instances) >= self.minimum


class ProjectCounter(Plugin):
    """An observer that counts each project's placed instances."""

    placed = Counter("rack_placed_instances", "Instances placed.", ["project"], registry=None)
    metrics = (placed,)

    def observe(self, request, decision):
        if isinstance(decision, Placed):
            self.placed.labels(request.project or "").inc(len(request.instances))


class FirstFit(Plugin):
    """A driver that fills the hosts in the order of their names."""

    def propose(self, hosts, request, allowed):
        for _ in request.instances:
            yield min(hosts.nodes[row].host for row in allowed().nonzero()[0])
