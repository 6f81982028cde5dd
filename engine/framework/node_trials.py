"""Builds the part of an explanation that is about one host."""

import math
from collections.abc import Iterator, Sequence

from shardsched.engine.scoring.scorer import ScoreBreakdown
from shardsched.engine.table.host_table import HostTable
from shardsched.model.decision import Candidate, FailedRule, NodeTrial, Share
from shardsched.model.hosts import host_states


def build_candidate(hosts: HostTable, breakdown: ScoreBreakdown, row: int) -> Candidate:
    shares = tuple(Share(*share) for share in breakdown.shares(row))
    return Candidate(hosts.nodes[row].host, math.fsum(part.share for part in shares), shares)


def build_node_trials(
    shard: str, hosts: HostTable, rows: Sequence[int], failed: Sequence[Sequence[FailedRule]], breakdown: ScoreBreakdown
) -> Iterator[NodeTrial]:
    """Yield, for each of these rows, the rules that its node fails and its rank among the scored nodes.

    `failed` has the rules that each row fails. `breakdown` must come from a ranking that was read to its end.
    """
    scores = breakdown.ranked_scores
    for row, rules in zip(rows, failed, strict=True):
        node = hosts.nodes[row]
        is_unmapped = host_states.UNMAPPED in host_states.states_of(node.attributes, is_enabled=node.enabled)
        warnings = (host_states.DESCRIPTIONS[host_states.UNMAPPED],) if is_unmapped else ()
        rank = 1 + sum(score > scores[row] for score in scores.values()) if row in scores else None
        candidate = build_candidate(hosts, breakdown, row) if rank else None
        yield NodeTrial(node.host, node.name, shard, tuple(rules), rank, candidate, warnings)
