"""The engine, which chooses hosts. It uses no RPC, SQL, global configuration or clock.

The names in `__all__` are the stable public API for plugins. The submodules are private.
"""

from shardsched.engine.columns import Mask, Vector
from shardsched.engine.plugins.base import Filter, Plugin, Weigher
from shardsched.engine.plugins.extension_points import (
    Advice,
    Advisor,
    Bind,
    Binding,
    Driver,
    MakeRoom,
    Normalise,
    Observer,
    Permit,
    PostFilter,
    PreBind,
    PreFilter,
    PreScore,
    QueueOrder,
    Reject,
    Reserve,
    TakeTurns,
    Wait,
)
from shardsched.engine.plugins.per_host import HostFilter, HostView, HostWeigher
from shardsched.engine.queue.occupancy import Occupant
from shardsched.engine.queue.victims import Vacancy
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts.fleet import Node
from shardsched.model.plugins import Rules
from shardsched.model.queue.tickets import ProjectUse, Waiter

__all__ = [
    "Advice",
    "Advisor",
    "Bind",
    "Binding",
    "Driver",
    "Filter",
    "HostFilter",
    "HostTable",
    "HostView",
    "HostWeigher",
    "MakeRoom",
    "Mask",
    "Node",
    "Normalise",
    "Observer",
    "Occupant",
    "Permit",
    "Plugin",
    "PostFilter",
    "PreBind",
    "PreFilter",
    "PreScore",
    "ProjectUse",
    "QueueOrder",
    "Reject",
    "Reserve",
    "Rules",
    "TakeTurns",
    "Vacancy",
    "Vector",
    "Wait",
    "Waiter",
    "Weigher",
]
