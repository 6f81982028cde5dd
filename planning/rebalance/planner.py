"""Choosing moves: off hosts to be drained, then to mend rules, then to empty hosts.

Repeating it comes to an end, since each kind of move lessens a count that no later kind raises: the instances on a
wrong host, the instances at odds with others, and the hosts in use.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import msgspec

from shardsched.planning.rebalance.consolidation import empty_hosts
from shardsched.planning.rebalance.layout import Cause, PlannedFleet
from shardsched.planning.rebalance.mover import Move, Mover


class Aims(NamedTuple):
    """`drain` is in addition to the disabled hosts."""

    most_moves: int
    drain: Collection[str] = ()
    pack: bool = True


class Stuck(msgspec.Struct, frozen=True):
    """An instance that should move, and the `obstacle` to that."""

    instance: str
    host: str
    reason: str
    detail: str
    obstacle: str


class Proposal(NamedTuple):
    """`emptied` are the hosts that packing frees. If it `is_cut_short`, the limit on moves was reached."""

    moves: list[Move]
    stuck: list[Stuck]
    emptied: list[str]
    is_cut_short: bool


def rebalance(mover: Mover, aims: Aims, tried: Callable[[int], None]) -> Proposal:
    layout = mover.layout
    disabled = (host for host, nodes in layout.nodes_of.items() if not any(node.enabled for node in nodes))
    draining = sorted({*aims.drain, *disabled})
    causes = {
        instance: Cause("drain", f"is on {host}, which is {'to be drained' if host in aims.drain else 'disabled'}")
        for host in draining
        for instance in sorted(layout.instances_on[host])
    }
    leaving = _leaving(layout, aims.drain)
    misplaced = layout.misplaced()
    stuck: dict[str, Stuck] = {}

    def note(instance: str, cause: Cause, obstacle: str | None) -> None:
        tried(1)
        if obstacle:
            stuck[instance] = Stuck(instance, layout.host_of(instance), *cause, obstacle)

    for instance, cause in (causes | {name: it for name, it in misplaced.items() if name not in causes}).items():
        if len(mover) < aims.most_moves:
            avoid = set(aims.drain)
            if instance in misplaced and misplaced[instance].rule == "shard":
                # A move would otherwise try its present shard first.
                avoid.update(node.host for node in layout.shards[layout.shard_of[layout.host_of(instance)]].hosts.nodes)
            note(instance, cause, mover.start(instance, cause, avoid))
    at_odds = layout.in_conflict()
    for instance in list(at_odds):
        if instance in at_odds and instance not in stuck and len(mover) < aims.most_moves:
            note(instance, at_odds[instance], _mend(mover, instance, at_odds, aims.drain))
    may_pack = aims.pack and len(mover) < aims.most_moves
    emptied = list(empty_hosts(mover, set(draining), aims.most_moves, tried)) if may_pack else []
    still = [each for name, each in stuck.items() if name in causes or name in misplaced or name in at_odds]
    return Proposal(mover.moves, leaving + still, emptied, len(mover) >= aims.most_moves)


def _leaving(layout: PlannedFleet, hosts: Collection[str]) -> list[Stuck]:
    """Those that already move off the hosts. Until that ends, the host is not empty."""
    sources = ((each.instance, layout.nodes.get(each.source_node_id or 0)) for each in layout.instances.values())
    return [
        Stuck(name, node.host, "drain", f"is on {node.host}, which is to be drained", "its move is not yet confirmed")
        for name, node in sources
        if node and node.host in hosts and node.host != layout.host_of(name)
    ]


def _mend(mover: Mover, instance: str, at_odds: dict[str, Cause], avoid: Collection[str]) -> str | None:
    """Move it if it is then at odds with nobody, and nobody new is. Keeps `at_odds` up to date."""
    occupants, kept = mover.layout.instances, len(mover)
    if obstacle := mover.start(instance, at_odds[instance], avoid):
        return obstacle
    project = occupants[instance].request.project
    after = mover.layout.in_conflict([project])
    if worse := next((name for name in after if name == instance or name not in at_odds), None):
        mover.take_back(kept)
        return f"after the best move, {worse} {after[worse].detail}"
    for name in [name for name in at_odds if occupants[name].request.project == project]:
        del at_odds[name]
    at_odds.update(after)
    return None
