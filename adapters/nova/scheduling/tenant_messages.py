"""What a tenant may read of a refusal. Nova shows it as the server's fault, so it names no host and no other tenant."""

import re

from shardsched.model.decision import Refused

_ELSEWHERE = "the group is elsewhere"
# From a database's address on, the text is the driver's, and tells of servers and accounts.
_ADDRESS = re.compile(r"[ (]*\b\w+://.*|\(/.*| /.*", re.DOTALL)


def of_refusal(refused: Refused) -> str:
    """Made from the funnel alone, because a filter's own words may quote what it saw on the hosts."""
    *earlier, last = refused.funnel
    if not earlier:
        return f"The shard {refused.shard} has no hosts."
    count = earlier[-1].left
    hosts = "host" if count == 1 else f"{count:,} hosts"
    elsewhere = f", as {_ELSEWHERE}" if _ELSEWHERE in refused.message else ""
    others = " The other shards of its route refused it too." if " Also, " in refused.message else ""
    return f"{last.step} removed the last {hosts} in the shard {refused.shard}{elsewhere}.{others}"


def of_failure(cause: object) -> str:
    text = str(cause)
    if (shortened := _ADDRESS.sub("", text)) != text:
        text = f"{shortened}; see the scheduler's log"
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."
