"""Prints a note that `rebalance` packs instances onto fewer hosts, because a user may expect it to spread them."""

from shardsched.cli.views import messages
from shardsched.cli.views.output import abbreviate
from shardsched.planning.rebalance.planner import RebalancePlan


def note_packing(plan: RebalancePlan) -> None:
    if not plan.may_pack:
        return
    text = "`rebalance` packs instances onto fewer hosts."
    if shards := plan.spreading_shards:
        noun = "shard" if len(shards) == 1 else "shards"
        text += f" In the {noun} {abbreviate(shards)}, the weighers spread instances instead."
        text += " To even out the hosts' usage, use `rebalance --level`."
    messages.note(text)
