"""The public API for callers. What `__all__` lists here is kept in every later version; the submodules are not."""

from shardsched.api.client import Client
from shardsched.api.decision import Decision, Explanation, Failed, FunnelStep, Placed, Placement, Refused
from shardsched.api.errors import Conflict, ErrorCode, InvalidInput, SchedulerError, Unreachable
from shardsched.api.history import Account
from shardsched.api.images import KnownImage, Layer
from shardsched.api.inventory import Aggregate, DaemonSet, Host, Inventory, Resource
from shardsched.api.listings import Allocation, HostCpus, HostRow, Released, Removed, Reported
from shardsched.api.plugins import Option
from shardsched.api.request import (
    Affinity,
    DisruptionBudget,
    Flavor,
    Gang,
    Group,
    Image,
    Preference,
    Request,
    Spread,
    Traits,
)
from shardsched.api.tickets import Ticket, TicketStatus, Victim
from shardsched.api.topology import (
    CoreTypeWanted,
    CpuKind,
    CpuPool,
    Device,
    DevicesWanted,
    FrequencyWanted,
    HugePages,
    Memory,
    NumaNode,
    PoolSizes,
)

__all__ = [
    "Account",
    "Affinity",
    "Aggregate",
    "Allocation",
    "Client",
    "Conflict",
    "CoreTypeWanted",
    "CpuKind",
    "CpuPool",
    "DaemonSet",
    "Decision",
    "Device",
    "DevicesWanted",
    "DisruptionBudget",
    "ErrorCode",
    "Explanation",
    "Failed",
    "Flavor",
    "FrequencyWanted",
    "FunnelStep",
    "Gang",
    "Group",
    "Host",
    "HostCpus",
    "HostRow",
    "HugePages",
    "Image",
    "InvalidInput",
    "Inventory",
    "KnownImage",
    "Layer",
    "Memory",
    "NumaNode",
    "Option",
    "Placed",
    "Placement",
    "PoolSizes",
    "Preference",
    "Refused",
    "Released",
    "Removed",
    "Reported",
    "Request",
    "Resource",
    "SchedulerError",
    "Spread",
    "Ticket",
    "TicketStatus",
    "Traits",
    "Unreachable",
    "Victim",
]
