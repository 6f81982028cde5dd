"""Builds the message that Nova shows to a tenant as a server's fault. It names no host and no other tenant."""

import re
from collections.abc import Collection

from shardsched.model.decision import Refused

# Everything from a database's address onwards is the driver's text, which may name servers and accounts.
_ADDRESS = re.compile(r"[ (]*\b\w+://.*|\(/.*| /.*", re.DOTALL)


def describe_refusal(refused: Refused, group_shards: Collection[str], shards_tried: int) -> str:
    """Describe a refusal by its funnel (the number of hosts left after each filter).

    The filters' messages are not used, because they may reveal host data.
    `group_shards` are the shards with members of the affinity group, if the group rule removed the last hosts.
    """
    *earlier_steps, last = refused.funnel
    if not earlier_steps:
        return f"The shard {refused.shard} has no hosts."
    count = earlier_steps[-1].left
    hosts = "host" if count == 1 else f"{count:,} hosts"
    elsewhere = ", as the group is elsewhere" if group_shards and refused.shard not in group_shards else ""
    others = " The other shards of its route refused it too." if shards_tried > 1 else ""
    return f"{last.step} removed the last {hosts} in the shard {refused.shard}{elsewhere}.{others}"


def describe_error(cause: object) -> str:
    text = str(cause)
    if (shortened := _ADDRESS.sub("", text)) != text:
        text = f"{shortened}; see the scheduler's log"
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."
