"""Decides whether a quick sync pass is enough to recheck a refused request, or whether a full pass is needed.

shardsched's copy of Nova's state may be slightly stale. A refused request is therefore tried again after a sync pass
has refreshed that copy.
"""

from collections.abc import Iterable
from typing import Final

from shardsched.model.decision import Failed, Refused
from shardsched.model.requests.request import Request

# These filter steps read only what a quick pass refreshes: Placement, the services, the cells and the aggregates.
_QUICK_STEPS: Final = frozenset({"shard", "host", "enabled", "traits", "providers"})


def needs_only_quick_pass(request: Request, refusals: Iterable[Refused | Failed]) -> bool:
    """Return whether a quick pass refreshes all the data that led to the refusals.

    A refusal's funnel lists every filter step that removed a host. Only a change to the data of those steps could let a
    host pass.
    """
    # Whether pinned CPUs may be allocated as VCPU depends on the nodes' NUMA reports. Only a full pass reads those.
    if "PCPU" in request.resources | request.overrides.provider_resources:
        return False
    # A move is routed to a shard according to the instance's current host. Only a full pass reads that host.
    if request.overrides.source_host:
        return False
    quick_steps = {*_QUICK_STEPS, *request.resources, *(rule.step_name for rule in request.overrides.node_rules)}
    funnels = (refusal.funnel for refusal in refusals if isinstance(refusal, Refused))
    return all(entry.step in quick_steps for funnel in funnels for entry in funnel)
