"""Builds the part of `explain`'s answer that is about one host: the rules that it fails, its score and its rank."""

import math
from collections.abc import Iterator, Sequence

from shardsched.engine.scoring.scorer import ScoreBreakdown
from shardsched.engine.table.host_table import HostTable
from shardsched.model.decision import Candidate, FailedRule, NodeTrial, WeigherShare
from shardsched.model.hosts import host_states


def build_candidate(hosts: HostTable, breakdown: ScoreBreakdown, row: int) -> Candidate:
    """Return the total score of the node in this row, with each weigher's contribution."""
    contributions = tuple(WeigherShare(*fields) for fields in breakdown.weigher_contributions(row))
    score = math.fsum(contribution.share for contribution in contributions)
    return Candidate(hosts.nodes[row].host, score, contributions)


def build_node_trials(
    shard: str, hosts: HostTable, rows: Sequence[int], failed: Sequence[Sequence[FailedRule]], breakdown: ScoreBreakdown
) -> Iterator[NodeTrial]:
    """Yield, for each of these rows, the rules that its node fails and its rank among the scored nodes.

    `failed` has the rules that each row fails. The caller must first iterate over the scorer's whole ranking, because a
    node's score is added to `breakdown.ranked_scores` only when the ranking yields that node.
    """
    scores = breakdown.ranked_scores
    for row, rules in zip(rows, failed, strict=True):
        node = hosts.nodes[row]
        is_unmapped = host_states.UNMAPPED in host_states.states_of(node.attributes, is_enabled=node.enabled)
        warnings = (host_states.DESCRIPTIONS[host_states.UNMAPPED],) if is_unmapped else ()
        rank = 1 + sum(score > scores[row] for score in scores.values()) if row in scores else None
        candidate = build_candidate(hosts, breakdown, row) if rank else None
        yield NodeTrial(node.host, node.name, shard, tuple(rules), rank, candidate, warnings)
