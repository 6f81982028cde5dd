"""Builds the message that Nova shows to a tenant as a server's fault. It names no host and no other tenant.

By default it gives only the cause. With `[router] detailed_faults`, it adds host counts, shards, plugins and errors.
"""

import re
from collections.abc import Collection
from typing import Final

from shardsched.adapters.nova.refusals import Refusal
from shardsched.model.decision import Refused
from shardsched.model.errors import ErrorCode, SchedulerError

# This matches a database's URL or path, and the driver's text after it. Both may name machines and accounts.
_ADDRESS = re.compile(r"[ (]*\b\w+://.*|\(/.*| /.*", re.DOTALL)
_NO_HOST: Final = "No host is available for this server."
# Each message, with the names of the filter steps that it describes. A refusal gets the message of the step that
# removed the last hosts.
_CAUSES: Final = {
    _NO_HOST: "shard enabled silent ComputeFilter cell exclude MetricsFilter isolated",
    "No host has room for this server.": "overfull claim held NumInstancesFilter AggregateNumInstancesFilter",
    "Every suitable host is busy. Try again later.": "IoOpsFilter AggregateIoOpsFilter",
    "The requested host is not available.": "host",
    "No suitable host is in the requested availability zone.": "zone",
    "No host has the features that the flavor or the image requires.": (
        "traits architecture host_selector ComputeCapabilitiesFilter ImagePropertiesFilter"
    ),
    "No host accepts this flavor.": "taints AggregateInstanceExtraSpecsFilter AggregateTypeAffinityFilter",
    "No host accepts this image.": "AggregateImagePropertiesIsolation IsolatedHostsFilter",
    "No suitable host is open to this project.": "AggregateMultiTenancyIsolation",
    "No suitable host satisfies the server group's policy.": "group spread affinity anti_affinity",
    "No suitable host satisfies the scheduler hints.": (
        "SameHostFilter DifferentHostFilter SimpleCIDRAffinityFilter JsonFilter"
    ),
    "No host has room for the server's CPU and NUMA layout.": "topology NUMATopologyFilter",
    "No host has the devices or other resources that the server needs.": "providers PciPassthroughFilter",
}
_CAUSE_BY_STEP: Final = {step: cause for cause, steps in _CAUSES.items() for step in steps.split()}


def describe_refusal(refused: Refused, resource_classes: Collection[str]) -> str:
    """Return a fixed text for the step that removed the last hosts. The step's own message may reveal host data."""
    # The funnel counts the shard's hosts, and then the hosts left after each step. An empty shard runs no step.
    step = refused.funnel[-1].step if len(refused.funnel) > 1 else "shard"
    if step in _CAUSE_BY_STEP:
        return _CAUSE_BY_STEP[step]
    # Any other step is a resource class, or else an operator's own plugin, whose name is not for tenants to see.
    return f"No suitable host has enough free {step}." if step in resource_classes else _NO_HOST


def describe_refusal_in_detail(refused: Refused, group_shards: Collection[str], shards_tried: int) -> str:
    """Describe a refusal with its filter step, its number of hosts and its shard.

    If a server group's affinity policy removed the last hosts, `group_shards` lists the shards of the group's members.
    """
    *earlier_steps, last_step = refused.funnel
    if not earlier_steps:
        return f"The shard {refused.shard} has no hosts."
    hosts_removed = earlier_steps[-1].left
    hosts = "host" if hosts_removed == 1 else f"{hosts_removed:,} hosts"
    is_in_other_shard = group_shards and refused.shard not in group_shards
    cause = ", because the server group is in another shard" if is_in_other_shard else ""
    other_shards = " The other shards of its route refused it too." if shards_tried > 1 else ""
    return f"{last_step.step} removed the last {hosts} in the shard {refused.shard}{cause}.{other_shards}"


def describe_error(error: Exception, *, in_detail: bool) -> str:
    if in_detail and isinstance(error, Refusal | SchedulerError):
        text = str(error)
        if (shortened := _ADDRESS.sub("", text)) != text:
            text = f"{shortened}; see the scheduler's log"
        return _as_sentence(text)
    if isinstance(error, Refusal):
        return _as_sentence(error.tenant_message)
    if in_detail:
        return f"The scheduler failed with {type(error).__name__}; see its log."
    if getattr(error, "code", None) is ErrorCode.UNREACHABLE:
        return "The scheduler is temporarily unavailable. Try again later."
    return "The scheduler could not complete the request."


def _as_sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."
