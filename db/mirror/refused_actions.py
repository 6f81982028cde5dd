"""The actions that the ledger refuses while it is a mirror (copy) of a Nova cloud, and what to use instead."""

from shardsched.model.errors import InvalidInput

# For each action that Nova mode refuses: its name in the error message, and the `openstack` command to use instead.
_NOVA_EQUIVALENTS = {
    "schedule": ("`schedule`", "server create"),
    "submit": ("`submit`", "server create"),
    "cancel": ("`cancel`", "server delete"),
    "pending": ("`pending`", "server list --status BUILD"),
    "outcome": ("`outcome`", "server show"),
    "adopt": ("`adopt`", "server create"),
    "release": ("`release`", "server delete"),
    "resize": ("`resize`", "server resize"),
    "move": ("`move`", "server migrate"),
    "reschedule": ("`reschedule`", "server evacuate"),
    "confirm": ("`confirm`", "server migration confirm"),
    "revert": ("`revert`", "server migration revert"),
    "report": ("`report` (`inventory load`)", "aggregate set"),
    "enable": ("`host enable`", "compute service set --enable"),
    "disable": ("`host disable`", "compute service set --disable"),
    "remove": ("`remove` (`host remove`)", "compute service delete"),
}


def nova_mode_error(action: str) -> InvalidInput:
    """Return the error for an action that Nova mode does not allow. `action` is a key of `_NOVA_EQUIVALENTS`."""
    name, command = _NOVA_EQUIVALENTS[action]
    return InvalidInput(f"{name} is refused in Nova mode, where Nova manages the fleet; use `openstack {command}`")
