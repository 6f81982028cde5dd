"""Reading where the instances are that some requests' rules speak of.

A batch may ask about most of a fleet's instances, and a row for each would cost more than deciding it. So the
database lists the nodes of a kind or a group in one value, from an index alone.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import chain

import sqlalchemy as sa

from shardsched.api.census import Census, Kind, Question, Tag, anchors_of, answers, kind_of, question_of, tags_of
from shardsched.api.fleet import Members
from shardsched.api.request import HOST, Request
from shardsched.db import groups, kinds
from shardsched.db.atlas import Atlas
from shardsched.db.claim_edits import MAIN_SLOT
from shardsched.db.connection import rows_among
from shardsched.db.documents import decode_ids
from shardsched.db.schema import claims

_NODES = sa.func.aggregate_strings(sa.cast(claims.c.node_id, sa.String(20)), ",")
_OF_KINDS = sa.select(claims.c.kind, _NODES).group_by(claims.c.kind)
_ALIKE = (claims.c.group_key, claims.c.group_rule, claims.c.excused)
_OF_GROUPS = sa.select(*_ALIKE, _NODES, sa.func.max(claims.c.slot)).group_by(*_ALIKE)
_PRESENT = sa.select(claims.c.instance, claims.c.kind, claims.c.node_id)


def members(connection: sa.Connection, requests: Sequence[Request], atlas: Atlas) -> dict[str, Members]:
    """What `groups.members` gives, but quicker for the large groups that are spread over domains."""
    if changing := groups.changing(requests):
        return groups.members(connection, groups.keys_of(requests), without=changing)
    large = groups.keys_of(request for request in requests if _counts_by_domain(request) and not request.terms)
    found = _plain_groups(connection, large, atlas) if large else {}
    return found | groups.members(connection, groups.keys_of(requests) - found.keys())


def read(
    connection: sa.Connection, requests: Sequence[Request], groups_of: Mapping[str, Members], atlas: Atlas
) -> Census:
    census = Census(atlas.labels_of)
    if not (concerned := [request for request in requests if request.has_neighbours]):
        return census
    relevant = _relevant_kinds(connection, concerned)
    listed = {key: _ids(text) for key, text in rows_among(connection, _OF_KINDS, claims.c.kind, list(relevant))}
    moving = (
        [name for request in concerned if request.terms or request.change for name in request.instances]
        if listed
        else []
    )
    present = rows_among(connection, _PRESENT, claims.c.instance, moving)
    counted = groups.keys_of(filter(_counts_by_domain, concerned))
    hosts = [groups_of[key].by_host for key in counted] + [it.terms.group_hosts for it in concerned if it.terms]
    if listed or any(hosts):
        atlas.cover(connection, chain.from_iterable(listed.values()), chain.from_iterable(hosts))
    for key, node_ids in listed.items():
        census.add_kind(relevant[key], _by_host(node_ids, atlas))
    for instance, key, node_id in present:
        if node_id in listed.get(key, ()) and node_id in atlas.host_of:
            census.present.setdefault(instance, []).append((relevant[key], atlas.host_of[node_id]))
    return census


def _counts_by_domain(request: Request) -> bool:
    return request.group is not None and (request.group.over != HOST or bool(request.spread))


def _relevant_kinds(connection: sa.Connection, requests: Sequence[Request]) -> dict[str, Kind]:
    questions = {question_of(it, rule) for it in requests for rule in (*it.affinity, *it.anti_affinity)}
    questions |= {question_of(it, rule) for it in requests for rule in it.spread if rule.selector}
    asking = {kind for request in requests if request.labels and (kind := kind_of(request))}
    # The index finds a selector's kinds by one requirement. Those that fail its others are not worth counting.
    asked: dict[Tag, list[Question]] = {}
    for question in questions:
        for anchor in anchors_of(question):
            asked.setdefault(anchor, []).append(question)
    offered = {tag for kind in asking for tag in tags_of(kind)}
    return {
        key: kind
        for key, kind in kinds.concerning(connection, questions, asking).items()
        if any(answers(kind, question) for tag in tags_of(kind) for question in asked.get(tag, ()))
        or any(anchor in offered for question in kind.shuns for anchor in anchors_of(question))
    }


def _plain_groups(connection: sa.Connection, keys: Collection[str], atlas: Atlas) -> dict[str, Members]:
    """Those of the groups in which no member can have two claims, so that counting claims counts members."""
    rows = rows_among(connection, _OF_GROUPS, claims.c.group_key, list(keys))
    nodes_of: dict[str, list[int]] = {key: [] for key in keys}
    rules: dict[str, str | None] = {}
    for key, rule, _, text, _ in sorted(rows, key=lambda row: (row.excused, row.group_rule or "")):
        nodes_of[key] += _ids(text)
        rules[key] = rules.get(key) or rule
    for key, *_, last_slot in rows:
        if last_slot != MAIN_SLOT:
            nodes_of.pop(key, None)
    if rows:
        atlas.cover(connection, chain.from_iterable(nodes_of.values()))
    found = {}
    for key, node_ids in nodes_of.items():
        by_host = _by_host(node_ids, atlas)
        shards = dict(zip(by_host, map(atlas.shard_of.__getitem__, by_host), strict=True))
        found[key] = Members(by_host, shards, rules.get(key))
    return found


def _ids(text: str) -> list[int]:
    return decode_ids(f"[{text}]")


def _by_host(node_ids: Sequence[int], atlas: Atlas) -> dict[str, int]:
    """A node that has just been removed took its claims with it."""
    return dict(Counter(filter(None, map(atlas.host_of.get, node_ids))))
