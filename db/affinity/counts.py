"""Reading where the instances are that some requests' rules speak of."""

from collections.abc import Mapping, Sequence
from itertools import chain

import sqlalchemy as sa

from shardsched.db.affinity import groups, label_index
from shardsched.db.affinity.member_cache import MemberCache
from shardsched.db.schema import claims
from shardsched.db.sql.database import rows_among
from shardsched.model.fleet import GroupMembers
from shardsched.model.labels.topology_counts import (
    AffinityTerm,
    LabelIndexKey,
    LabelSet,
    TopologyCounts,
    index_keys_of_labels,
    index_keys_of_term,
    label_set_of,
    matches_term,
    term_of,
)
from shardsched.model.request import HOST, Request

_PRESENT = sa.select(claims.c.instance, claims.c.kind, claims.c.node_id)


def members(connection: sa.Connection, requests: Sequence[Request], rolls: MemberCache) -> dict[str, GroupMembers]:
    """What `groups.members` gives, but quicker for the large groups that are spread over domains."""
    if changing := groups.changing(requests):
        return groups.members(connection, groups.keys_of(requests), without=changing)
    found = rolls.of_groups(connection, _rolled(requests))
    for key in groups.keys_of(it for it in requests if it.group and it.group.draws_together) & found.keys():
        found[key].shard_of = {host: rolls.atlas.shard_of[host] for host in found[key].by_host}
    return found | groups.members(connection, groups.keys_of(requests) - found.keys())


def read(
    connection: sa.Connection, requests: Sequence[Request], groups_of: Mapping[str, GroupMembers], rolls: MemberCache
) -> TopologyCounts:
    """`groups_of` must have been read with the same `rolls`."""
    atlas = rolls.atlas
    if not (concerned := [request for request in requests if request.has_neighbours]):
        return TopologyCounts()
    relevant = _relevant_kinds(connection, concerned)
    listed = rolls.of_kinds(connection, relevant)
    moving = (
        [name for request in concerned if request.terms or request.change for name in request.instances]
        if listed
        else []
    )
    present = rows_among(connection, _PRESENT, claims.c.instance, moving)
    counted = groups.keys_of(filter(_counts_by_domain, concerned))
    covered = set(filter(rolls.has_group, _rolled(requests)))
    hosts = [groups_of[key].by_host for key in counted - covered]
    hosts += [it.terms.group_hosts for it in concerned if it.terms]
    if any(hosts):
        atlas.cover(connection, hosts=chain.from_iterable(hosts))
    census = TopologyCounts(atlas.sites)
    for key, by_host in listed.items():
        census.add_kind(relevant[key], by_host)
    for instance, key, node_id in present:
        if atlas.host_of.get(node_id) in listed.get(key, ()):
            census.present.setdefault(instance, []).append((relevant[key], atlas.host_of[node_id]))
    return census


def _rolled(requests: Sequence[Request]) -> set[str]:
    """The groups that `members` asks the rolls for."""
    if groups.changing(requests):
        return set()
    return groups.keys_of(request for request in requests if _counts_by_domain(request) and not request.terms)


def _counts_by_domain(request: Request) -> bool:
    return request.group is not None and (request.group.over != HOST or bool(request.spread))


def _relevant_kinds(connection: sa.Connection, requests: Sequence[Request]) -> dict[str, LabelSet]:
    questions = {term_of(it, rule) for it in requests for rule in (*it.affinity, *it.anti_affinity)}
    questions |= {term_of(it, rule) for it in requests for rule in it.spread if rule.selector}
    asking = {kind for request in requests if request.labels and (kind := label_set_of(request))}
    # The index finds a selector's kinds by one requirement. Those that fail its others are not worth counting.
    asked: dict[LabelIndexKey, list[AffinityTerm]] = {}
    for question in questions:
        for anchor in index_keys_of_term(question):
            asked.setdefault(anchor, []).append(question)
    offered = {tag for kind in asking for tag in index_keys_of_labels(kind)}
    return {
        key: kind
        for key, kind in label_index.concerning(connection, questions, asking).items()
        if any(matches_term(kind, question) for tag in index_keys_of_labels(kind) for question in asked.get(tag, ()))
        or any(anchor in offered for question in kind.shuns for anchor in index_keys_of_term(question))
    }
