"""Decides whether a quick sync pass is enough to confirm a refusal, or whether a full pass is needed.

The mirror may be slightly stale, so a request is tried again after a sync pass before it is finally refused.
"""

from collections.abc import Iterable
from typing import Final

from shardsched.model.decision import Failed, Refused
from shardsched.model.requests.request import Request

# These steps read only what a quick pass refreshes: Placement, the services, the cells and the aggregates.
_QUICK_STEPS: Final = frozenset({"shard", "host", "enabled", "traits", "providers"})


def needs_only_quick_pass(request: Request, refusals: Iterable[Refused | Failed]) -> bool:
    """Return whether every host was removed by a filter step whose data a quick pass refreshes.

    A refusal's funnel lists every step that removed a host, so a change to any other data could not let a host pass.
    """
    # The computes' reports decide whether pinned CPUs may come from VCPU instead.
    if "PCPU" in request.resources | request.overrides.provider_resources:
        return False
    # The instance's current host decides the shard of a move.
    if request.overrides.source_host:
        return False
    steps = {*_QUICK_STEPS, *request.resources, *(rule.step_name for rule in request.overrides.node_rules)}
    return all(each.step in steps for it in refusals if isinstance(it, Refused) for each in it.funnel)
