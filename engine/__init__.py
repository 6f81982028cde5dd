"""Deciding which hosts. Pure: no RPC, SQL, global configuration or clock.

What `__all__` lists is the public API for plugins, and is kept in every later version; the submodules are not.
"""

from shardsched.api.fleet import Node
from shardsched.api.plugins import Rules
from shardsched.api.tickets import ProjectUse, Waiter
from shardsched.engine.columns import Mask, Vector
from shardsched.engine.per_host import HostFilter, HostView, HostWeigher
from shardsched.engine.plugins import Filter, Plugin, Weigher
from shardsched.engine.points import (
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
from shardsched.engine.queue.evicting import Occupant, Vacancy
from shardsched.engine.table import HostTable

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
