"""Removes the fields that no filter will read from requests, so that more requests have the same shape.

A shape is a request without its id and instance names. The engine prepares its filters once for each shape.
"""

import functools
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from shardsched.engine.framework.profile import Framework
from shardsched.model.labels.relations import has_relations
from shardsched.model.requests.request import Request
from shardsched.shards.state import ShardState


class SharedShapes:
    """Simplifies requests. Each method takes a routed request, and the shards whose filters will judge it."""

    def __init__(self, states: Mapping[str, ShardState]) -> None:
        self._states = states
        metadata = (metadata for state in states.values() for metadata in state.hosts.distinct_metadata())
        text = " ".join({value for each in metadata for values in each.values() for value in values})
        self._is_in_metadata = functools.cache(lambda project: project in text)

    def has_only_built_in_plugins(self, routed: Request, shards: Sequence[str]) -> bool:
        """Return whether the shards use only built-in plugins.

        Only for those is it known which fields they read, and that they judge each node by itself.
        """
        return all(_is_built_in(self._states[shard].engine(routed.profile).framework) for shard in shards)

    def without_unused_fields(self, routed: Request, shards: Sequence[str]) -> Request:
        """Return the request without its source host, and without its project if no filter will read that."""
        if routed.overrides.source_host:
            routed = routed.with_overrides(source_host=None)
        if (
            has_relations(routed)
            or self._is_in_metadata(routed.project or "")
            or not self.has_only_built_in_plugins(routed, shards)
        ):
            return routed
        return replace(routed, project=None)

    def for_attribute_filters(self, routed: Request, shards: Sequence[str]) -> Request:
        """Return a request for which the filters that read only a host's attributes give the same results."""
        if not self.has_only_built_in_plugins(routed, shards):
            return routed
        return self.without_unused_fields(without_instance_rules(routed), shards)


def without_instance_rules(request: Request) -> Request:
    """Return the request without its group, its labels and its rules on other instances."""
    hints = {name: value for name, value in request.hints.items() if name != "group"}
    alone = replace(request, group=None, hints=hints, labels={}, affinity=(), anti_affinity=(), spread=())
    return alone.with_overrides(known_members={}) if alone.overrides.known_members else alone


@functools.lru_cache(maxsize=256)
def _is_built_in(framework: Framework) -> bool:
    is_own = all(type(plugin).__module__.startswith("shardsched.") for plugin in framework.all_plugins)
    return is_own and not (framework.advisors or framework.driver)
