"""The public API for callers. The names in `__all__` are stable, and the submodules are private."""

from shardsched.api.client import Client
from shardsched.model.decision import Decision, Explanation, Failed, FunnelStep, Placed, Placement, Refused
from shardsched.model.errors import Conflict, ErrorCode, InvalidInput, SchedulerError, Unreachable
from shardsched.model.hosts.images import KnownImage, Layer
from shardsched.model.hosts.inventory import Aggregate, DaemonSet, Host, Inventory
from shardsched.model.numa.topology import (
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
from shardsched.model.plugins import Option
from shardsched.model.queue.tickets import Ticket, TicketStatus, Victim
from shardsched.model.reports.call_results import Allocation, HostCpus, HostRow, Released, Removed, Reported
from shardsched.model.reports.history import HistoryRecord
from shardsched.model.requests.request import (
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
from shardsched.model.resources import Resource

Account = HistoryRecord  # The public name of the records that `Client.why` returns.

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
