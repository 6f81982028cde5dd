"""Turns a daemon set (as in Kubernetes, one instance on every matching host) into one request for each host."""

import hashlib
from collections.abc import Collection
from typing import Final

import msgspec

from shardsched.model import limits, selectors
from shardsched.model.hosts import isolation
from shardsched.model.hosts.fleet import Node
from shardsched.model.hosts.inventory import ZONE_KEY, DaemonSet
from shardsched.model.labels import taints
from shardsched.model.requests.request import Request

INSTANCE_PREFIX: Final = "daemon:"
REQUEST_PREFIX: Final = "daemon-set-"


def instance_name(name: str, host: str) -> str:
    full_name = f"{INSTANCE_PREFIX}{name}@{host}"
    if len(full_name) <= limits.NAME_LENGTH:
        return full_name
    return full_name[: limits.NAME_LENGTH - 16] + _digest(full_name.encode())


def daemon_set_name(instance: str) -> str:
    return instance.removeprefix(INSTANCE_PREFIX).partition("@")[0]


def revision(daemon_set: DaemonSet) -> str:
    """Return a tag that identifies the current version of the set's instance template.

    The set's request ids start with the tag, so an outdated instance can be recognized by its request id. The tag stays
    the same if only the set's host selector, traits or zone changes.
    """
    template = (
        daemon_set.resources,
        daemon_set.project,
        daemon_set.labels,
        daemon_set.runtime_class,
        daemon_set.priority,
    )
    return REQUEST_PREFIX + _digest(msgspec.json.encode((template, daemon_set.tolerations), order="deterministic"))


def request_for(daemon_set: DaemonSet, host: str, request_id: str = "") -> Request:
    fields = msgspec.structs.asdict(daemon_set)
    return Request((instance_name(fields.pop("name"), host),), id=request_id, host=host, **fields)


def should_stay_on(daemon_set: DaemonSet, node: Node) -> bool:
    """Return whether an existing instance of the set may stay on the node."""
    return (
        selectors.any_matches(selectors.alternatives(daemon_set.host_selector), node.labels)
        and node.traits.issuperset(daemon_set.traits.required)
        and node.traits.isdisjoint(daemon_set.traits.forbidden)
        and (daemon_set.zone is None or daemon_set.zone in node.metadata.get(ZONE_KEY, ()))
        and not taints.untolerated(node.taints, daemon_set.tolerations, (taints.NO_EXECUTE,))
    )


def should_run_on(daemon_set: DaemonSet, node: Node, routed_shards: Collection[str]) -> bool:
    """Return whether a node without an instance of the set should get one.

    `routed_shards` are the shards to which the set's requests are routed. An isolated shard takes only the requests
    that are routed to it, so its nodes get an instance only if the shard is in `routed_shards`.
    """
    if isolation.is_isolated_but_not_in_one_shard(node):  # Its aggregates name several shards, or none.
        return False
    if (isolated_shard := isolation.isolated_shard_of(node)) is not None and isolated_shard not in routed_shards:
        return False
    untolerated = taints.untolerated(node.taints, daemon_set.tolerations, taints.BLOCKING_EFFECTS)
    return node.enabled and not untolerated and should_stay_on(daemon_set, node)


def _digest(text: bytes) -> str:
    return hashlib.blake2b(text, digest_size=8).hexdigest()
