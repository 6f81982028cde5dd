"""Estimates the fractions of a node's CPUs and memory that are in use.

The estimate is the node's measured load, plus an assumed load for the instances that are too new to be measured.
"""

import math
from typing import Final, NamedTuple

from shardsched.model.hosts.fleet import Node, NodeUsage
from shardsched.model.hosts.load import Load, NodeLoad
from shardsched.model.plugins import Option

# A host's usual peak is its smoothed mean plus this many standard deviations.
DEVIATIONS: Final = 2.0

# A host at either limit is called "hot", and LoadFilter rejects it.
MAX_CPU: Final = Option("max_cpu_load", float, 0.9, "A host is hot once this fraction of its CPUs is in use.", 0.01)
MAX_MEMORY: Final = Option(
    "max_memory_load", float, 0.95, "A host is hot once this fraction of its memory is in use.", 0.01
)
NEW_INSTANCE_CPU: Final = Option(
    "new_instance_cpu_load",
    float,
    0.25,
    "The fraction of an instance's CPUs assumed busy until its load is measured.",
    0,
)


class LoadFractions(NamedTuple):
    cpu: float
    memory: float


def usual_peak_cpus(mean: float, variance: float) -> float:
    return mean + DEVIATIONS * math.sqrt(variance)


def current_load(node: Node, usage: NodeUsage, load: NodeLoad, new_instance_cpu: float) -> LoadFractions:
    """Estimate the load from the latest sample. `new_instance_cpu` is the value of the option NEW_INSTANCE_CPU."""
    return _with_new_instances(node, usage, load, load.total.latest.cpus, new_instance_cpu)


def peak_load(node: Node, usage: NodeUsage, load: NodeLoad, new_instance_cpu: float) -> LoadFractions:
    """Like `current_load`, but use the node's usual peak of CPU use if that is above the latest sample."""
    latest, mean, variance = load.total
    peak_cpus = max(latest.cpus, usual_peak_cpus(mean.cpus, variance))
    return _with_new_instances(node, usage, load, peak_cpus, new_instance_cpu)


def allocated_fractions(node: Node, usage: NodeUsage) -> LoadFractions:
    return fractions(Load.allocated(usage.used), Load.allocatable(node.resources))


def fractions(load: Load, size: Load) -> LoadFractions:
    cpu = load.cpus / size.cpus if size.cpus else 0.0
    return LoadFractions(cpu, load.memory_mb / size.memory_mb if size.memory_mb else 0.0)


def _with_new_instances(
    node: Node, usage: NodeUsage, load: NodeLoad, cpus: float, new_instance_cpu: float
) -> LoadFractions:
    allocated, measured = Load.allocated(usage.used), load.measured_allocations
    cpus += new_instance_cpu * max(allocated.cpus - measured.cpus, 0)
    memory_mb = load.total.latest.memory_mb + max(allocated.memory_mb - measured.memory_mb, 0)
    return fractions(Load(cpus, memory_mb), Load.physical(node.resources))
