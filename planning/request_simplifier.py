"""Removes from requests the fields that no filter will read, so that more requests have the same shape.

A shape is a request without its id and instance names. The engine prepares its filters once for each shape.
"""

import functools
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from shardsched.constraints.registry import dependencies_of
from shardsched.engine.framework.profile import Framework
from shardsched.model.requests.request import Request
from shardsched.shards.state.shard_state import ShardState


class RequestSimplifier:
    """Removes the request fields that the filters of the given shards will not read.

    In each method, `routed` is a request as the router would send it to a worker (routing may set its profile), and
    `shards` names the shards to be tried.
    """

    def __init__(self, states: Mapping[str, ShardState]) -> None:
        self._states = states
        # A filter may compare the project with aggregate metadata, so a project that appears there must be kept.
        all_metadata = (metadata for state in states.values() for metadata in state.hosts.distinct_metadata())
        text = " ".join({value for metadata in all_metadata for values in metadata.values() for value in values})
        self._is_in_metadata = functools.cache(lambda project: project in text)

    def has_only_built_in_plugins(self, routed: Request, shards: Sequence[str]) -> bool:
        """Return whether the shards use only built-in plugins.

        Built-in plugins read known fields and judge each node independently of the others. Other plugins may read any
        field or compare nodes.
        """
        return all(_is_built_in(self._states[shard].engine(routed.profile).framework) for shard in shards)

    def without_unused_fields(self, routed: Request, shards: Sequence[str]) -> Request:
        """Return the request without its source host. Also remove its project, unless a filter may read that field."""
        if routed.overrides.source_host:
            routed = routed.with_overrides(source_host=None)
        if (
            dependencies_of(routed).depends_on_other_instances
            or self._is_in_metadata(routed.project or "")
            or not self.has_only_built_in_plugins(routed, shards)
        ):
            return routed
        return replace(routed, project=None)

    def for_attribute_filters(self, routed: Request, shards: Sequence[str]) -> Request:
        """Simplify the request further. Use the result only with filters that read host attributes and ignore usage."""
        if not self.has_only_built_in_plugins(routed, shards):
            return routed
        return self.without_unused_fields(without_instance_rules(routed), shards)


def without_instance_rules(request: Request) -> Request:
    """Return the request without its server group, its labels, and its affinity, anti-affinity and spread rules."""
    hints = {name: value for name, value in request.hints.items() if name != "group"}
    simplified = replace(request, group=None, hints=hints, labels={}, affinity=(), anti_affinity=(), spread=())
    return simplified.with_overrides(known_members={}) if simplified.overrides.known_members else simplified


@functools.lru_cache(maxsize=256)
def _is_built_in(framework: Framework) -> bool:
    are_all_built_in = all(type(plugin).__module__.startswith("shardsched.") for plugin in framework.all_plugins)
    return are_all_built_in and not (framework.advisors or framework.driver)
