"""A refusal is confirmed by a quick sync pass only if that pass reads everything that the refusal depends on."""

import pytest

from shardsched.adapters.nova.scheduling.refresh import needs_only_quick_pass
from shardsched.api import Request
from shardsched.model.decision import FunnelStep, Refused

BOOT = Request(("vm",), {"VCPU": 2, "MEMORY_MB": 512})


def refusal(*steps):
    funnel = tuple(FunnelStep(step, 0) for step in ("shard", *steps))
    return Refused(shard="default", message="no host", funnel=funnel)


@pytest.mark.parametrize(
    ("request_", "refusals", "is_quick"),
    [
        (BOOT, [refusal("enabled", "MEMORY_MB")], True),
        (BOOT, [refusal("traits", "providers")], True),
        (BOOT, [refusal("MEMORY_MB", "NUMATopologyFilter")], False),
        (BOOT, [refusal("VCPU"), refusal("group")], False),
        (Request(("vm",), {"PCPU": 2}), [refusal("PCPU")], False),
        (BOOT.with_overrides(source_host="old"), [refusal("VCPU")], False),
    ],
    ids=["capacity", "providers", "NUMA", "a group in another shard", "pinned CPUs", "a move"],
)
def test_the_steps_of_a_refusal_decide_the_kind_of_pass(request_, refusals, is_quick):
    assert needs_only_quick_pass(request_, refusals) == is_quick
