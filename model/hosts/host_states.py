"""The states in which a host is out of service.

Any host can be DISABLED. The other states occur only for hosts that are mirrored (copied) from Nova.
"""

from collections.abc import Mapping
from typing import Any, Final

# A mirrored node's attributes list its states under this key. A node that is in service does not have the key.
STATES_KEY: Final = "out_of_service"

DISABLED: Final = "disabled"
FORCED_DOWN: Final = "forced down"
DOWN: Final = "down"
# The node's row in Nova's database cannot be parsed.
MALFORMED: Final = "malformed"
# Nova has not mapped the host to its cell. Like nova-scheduler, shardsched may choose the host. The build then fails.
UNMAPPED: Final = "unmapped"

# What each state of a mirrored node means, and what to do about it.
DESCRIPTIONS: Final = {
    DISABLED: "its nova-compute service is disabled; `openstack compute service list --long` shows why",
    FORCED_DOWN: "its nova-compute service is forced down; `openstack compute service set --up` undoes that",
    DOWN: "its nova-compute service is down, as it has not reported within service_down_time; see that service's log",
    MALFORMED: "its row in Nova's compute_nodes table cannot be parsed; `shardsched status` shows why",
    UNMAPPED: "it is not mapped to its cell, so builds on it fail; run `nova-manage cell_v2 discover_hosts`",
}


def states_of(attributes: Mapping[str, Any], *, is_enabled: bool) -> tuple[str, ...]:
    """Return a node's states, or an empty tuple if the node is in service."""
    stored_states = attributes.get(STATES_KEY)
    states = tuple(map(str, stored_states)) if isinstance(stored_states, list) else ()
    # Planning commands enable and disable hosts in a scratch copy of the database, without updating the attribute.
    # `is_enabled` therefore takes precedence.
    if is_enabled:
        return (UNMAPPED,) if UNMAPPED in states else ()
    return states if set(states) - {UNMAPPED} else (DISABLED, *states)
