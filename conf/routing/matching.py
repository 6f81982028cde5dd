"""Tests requests against the configured routes, which are the rules that send a request to shards."""

from collections.abc import Iterable

from shardsched.conf.settings import Route
from shardsched.model import plugins
from shardsched.model.errors import PluginFailed
from shardsched.model.hosts.inventory import DEFAULT_SHARD
from shardsched.model.requests.request import Request


class RouteMatcher:
    """Tests requests against one route, with a matcher plugin for each of the route's keys, such as `flavor`."""

    def __init__(self, route: Route) -> None:
        classes = plugins.installed(plugins.MATCHERS).classes
        self.config = route
        self._matchers = {key: classes[key](values) for key, values in route.match.items()}

    def matches(self, request: Request) -> bool:
        """Return whether the request matches every key of the route. Raises PluginFailed."""
        for key, matcher in self._matchers.items():
            try:
                if not matcher.matches(request):
                    return False
            except Exception as error:
                raise PluginFailed.from_error(f"{key} (of the route {self.config.name})", error) from error
        return True


def routed_shards(routes: Iterable[Route], request: Request) -> tuple[str, ...]:
    """Return the shards of the first route that matches, or else the default shard.

    If a matcher raises an exception, return no shards.
    """
    try:
        return next((route.all_shards for route in routes if RouteMatcher(route).matches(request)), (DEFAULT_SHARD,))
    except PluginFailed:
        return ()
