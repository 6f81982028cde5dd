"""Host descriptions, from which the tests create either running computes or database rows."""

import random
import uuid
from dataclasses import dataclass, field

PROJECT = "5" * 32
USER = "6" * 32
ADMIN_TOKEN, MEMBER_TOKEN = "admin-token-that-must-stay-secret", "member-token-that-must-stay-secret"
ROLES_BY_TOKEN = {ADMIN_TOKEN: "admin,member,reader", MEMBER_TOKEN: "member,reader"}
CELLS = ("cell1", "cell2")


def uuid_of(name):
    """Return the UUID of the cell, node, provider or seeded aggregate with this name."""
    return str(uuid.uuid5(uuid.NAMESPACE_DNS, name))


@dataclass
class Instance:
    """An existing instance on a seeded host's first node."""

    uuid: str
    resources: dict
    project: str = PROJECT


@dataclass
class Host:
    """A compute service. Each of its nodes has all of `resources`, `traits` and `children`.

    `resources` maps a class to its total, or to Placement's inventory fields. `children` maps a suffix to the
    resources of a nested provider, which is named NODE_SUFFIX.
    """

    name: str
    cell: str = CELLS[0]
    nodes: tuple = ()
    resources: dict = field(default_factory=lambda: {"VCPU": 64, "MEMORY_MB": 262144, "DISK_GB": 2000})
    traits: tuple = ()
    children: dict = field(default_factory=dict)
    # The remaining fields are for seeded fleets only. The last two override columns of `services` and `compute_nodes`.
    instances: list = field(default_factory=list)
    service: dict = field(default_factory=dict)
    compute_node: dict = field(default_factory=dict)

    def __post_init__(self):
        self.nodes = self.nodes or (self.name,)


@dataclass
class Aggregate:
    name: str
    hosts: list
    metadata: dict = field(default_factory=dict)


def inventory_of(resources):
    """Expand `resources` into Placement's full inventory fields."""
    inventory = {}
    for name, given in resources.items():
        fields = given if isinstance(given, dict) else {"total": given}
        defaults = {"reserved": 0, "min_unit": 1, "max_unit": fields["total"], "step_size": 1, "allocation_ratio": 1.0}
        inventory[name] = defaults | fields
    return inventory


def identical_hosts(count, *, max_instances=8, seed=0):
    """Return identical hosts that alternate between the cells, each with up to `max_instances` instances."""
    rng = random.Random(seed)
    size = {"VCPU": 4, "MEMORY_MB": 8192, "DISK_GB": 40}
    return [
        Host(
            f"host{number:05}",
            CELLS[number % len(CELLS)],
            instances=[Instance(uuid_of(f"{number}.{i}"), size) for i in range(rng.randint(0, max_instances))],
        )
        for number in range(count)
    ]
