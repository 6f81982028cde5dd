"""How a daemon set becomes a request for each of its hosts."""

import hashlib
from typing import Final

import msgspec

from shardsched.model import limits
from shardsched.model.fleet import Node
from shardsched.model.inventory import ZONE_KEY, DaemonSet
from shardsched.model.labels import selectors, taints
from shardsched.model.request import Request

INSTANCE_PREFIX: Final = "daemon:"
REQUEST_PREFIX: Final = "daemon-set-"


def instance_name(name: str, host: str) -> str:
    whole = f"{INSTANCE_PREFIX}{name}@{host}"
    return whole if len(whole) <= limits.NAME_LENGTH else whole[: limits.NAME_LENGTH - 16] + _digest(whole.encode())


def set_name(instance: str) -> str:
    return instance.removeprefix(INSTANCE_PREFIX).partition("@")[0]


def edition(daemons: DaemonSet) -> str:
    """How the id of each of its requests begins. It changes with what an instance is, but not with where one goes."""
    what = (daemons.resources, daemons.project, daemons.labels, daemons.runtime_class, daemons.priority)
    return REQUEST_PREFIX + _digest(msgspec.json.encode((what, daemons.tolerations), order="deterministic"))


def request_for(daemons: DaemonSet, host: str, request_id: str = "") -> Request:
    fields = msgspec.structs.asdict(daemons)
    return Request((instance_name(fields.pop("name"), host),), id=request_id, host=host, **fields)


def keeps(daemons: DaemonSet, node: Node) -> bool:
    """Whether an instance that is on the node should stay."""
    return (
        selectors.any_matches(selectors.alternatives(daemons.host_selector), node.labels)
        and node.traits.issuperset(daemons.traits.required)
        and node.traits.isdisjoint(daemons.traits.forbidden)
        and (daemons.zone is None or daemons.zone in node.metadata.get(ZONE_KEY, ()))
        and not taints.untolerated(node.taints, daemons.tolerations, (taints.NO_EXECUTE,))
    )


def wants(daemons: DaemonSet, node: Node) -> bool:
    """Whether the node should be given an instance, if it has none."""
    barred = taints.untolerated(node.taints, daemons.tolerations, taints.BLOCKING_EFFECTS)
    return node.enabled and not barred and keeps(daemons, node)


def _digest(text: bytes) -> str:
    return hashlib.blake2b(text, digest_size=8).hexdigest()
