"""The index from labels to claims, and the locks on labels.

Each claim refers to a `LabelSet` (the instance's labels and anti-affinity terms), which is a row of the table `kinds`.
The table `kind_tags` indexes the label sets by tag. A tag is a digest of a label and a relation, "has" or "shuns". A
label set gets a "has" tag for each of its own labels. For each anti-affinity term, it gets a "shuns" tag for a label
that the term selects. With these tags, a lookup reads only the likely matches, whether it looks for the instances that
match a term or for the terms that match an instance. The lock rows are in the table `scopes`.

An instance matches a term's selector only if it meets every requirement. To look up, index or lock a term, it is
therefore enough to use any one of its requirements. This module picks the requirement with the rarest labels. Two
processes need not pick the same requirement.
"""

import functools
import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence, Set
from typing import Final

import msgspec
import sqlalchemy as sa

from shardsched.constraints.registry import dependencies_of
from shardsched.db.affinity import groups
from shardsched.db.documents import encode
from shardsched.db.schema import claims, kind_tags, kinds, scopes
from shardsched.db.sql.database import Database, chunks, rows_among
from shardsched.db.sql.dialects import plus_one, upsert
from shardsched.model.labels import topology_counts
from shardsched.model.labels.topology_counts import (
    AffinityTerm,
    LabelIndexKey,
    LabelSet,
    index_keys_by_requirement,
    index_keys_of_labels,
    rarest_index_keys,
)
from shardsched.model.requests.request import Request, digest_of

_DELETED_AT_ONCE: Final = 1000
# The count of a tag's label sets stops at this number, because counting all of them would be slow for a common label.
_COUNTED_AT_ONCE: Final = 1000
# The shard name under which the clean-up (`delete_unused`) and `adopt` lock labels. `adopt` records instances that are
# already running, and ignores constraints. It locks only to stop the clean-up from deleting the adopted label sets.
_NO_SHARD: Final = ""

_TAGGED = sa.select(kinds.c.key, kinds.c.description).join_from(kind_tags, kinds, kind_tags.c.kind == kinds.c.key)
_FIRST_ROWS = (
    sa.select(kind_tags.c.tag)
    .where(kind_tags.c.tag.in_(sa.bindparam("tags", expanding=True)))
    .order_by(kind_tags.c.tag)
    .limit(_COUNTED_AT_ONCE)
    .subquery()
)
_ROW_COUNTS = sa.select(_FIRST_ROWS.c.tag, sa.func.count()).group_by(_FIRST_ROWS.c.tag)
_CHILDREN = sa.select(scopes.c.key, scopes.c.parent)
_LOCK_COUNTS = sa.select(scopes.c.key, scopes.c.turns)  # `turns` counts how often a row was locked after its creation.
_UNUSED = sa.select(kinds.c.key, kinds.c.description).where(~sa.exists().where(claims.c.kind == kinds.c.key))


def key_of(request: Request) -> str | None:
    label_set = topology_counts.label_set_of(request)
    return None if label_set is None else _key(label_set)


def lock_and_index(connection: sa.Connection, requests: Iterable[Request], shard: str | None) -> None:
    """Lock the requests' labels and cross-shard terms, and index their label sets. `shard` is None for adoption."""
    requests = [request for request in requests if dependencies_of(request).needs_domain_counts]
    label_sets = {label_set for request in requests if (label_set := topology_counts.label_set_of(request))}
    terms = {term for request in requests for term in dependencies_of(request).locked_terms}
    cross_shard_terms = terms if shard else set()
    if label_sets or cross_shard_terms:
        own_tags = {tag for label_set in label_sets for tag in _tags_to_lock(label_set)}
        _lock(connection, shard or _NO_SHARD, own_tags, _tags_covering_terms(connection, cross_shard_terms, label_sets))
        _insert(connection, {_key(label_set): label_set for label_set in label_sets})


def find_label_sets(
    connection: sa.Connection, terms: Collection[AffinityTerm], request_label_sets: Collection[LabelSet]
) -> dict[str, LabelSet]:
    """Return the label sets that may match the terms, or whose anti-affinity may match `request_label_sets`."""
    tags = _tags_covering_terms(connection, terms, request_label_sets)
    tags.update(_tag_key("shuns", key) for label_set in request_label_sets for key in index_keys_of_labels(label_set))
    return {key: _decode(text) for key, text in rows_among(connection, _TAGGED, kind_tags.c.tag, tags)}


def delete_unused(database: Database) -> None:
    """Delete every label set that no claim refers to. Each transaction is kept short, because it blocks new claims."""
    unused = database.read(lambda connection: connection.execute(_UNUSED).all())
    for rows in chunks(unused, _DELETED_AT_ONCE):
        database.write(functools.partial(_delete, unused={key: _decode(text) for key, text in rows}))


def _lock(connection: sa.Connection, shard: str, own_tags: Set[str], cross_shard_tags: Set[str]) -> None:
    """Lock `own_tags` in this shard only, and `cross_shard_tags` in every shard.

    If one claim's required term could match the instance of another claim, these locks make the two claims take turns.
    With only one lock row per label, a common label would make all shards wait for each other. Each label therefore has
    a parent row, and a child row for each shard. An instance locks only its own shard's child. A term that spans shards
    locks the parent and then every child. A child is created only under the parent's lock, so the term misses no child.
    """
    tag_by_child = {_child_key(tag, shard): tag for tag in own_tags - cross_shard_tags}
    existing = dict(rows_among(connection, _LOCK_COUNTS, scopes.c.key, tag_by_child)).keys()
    groups.lock(connection, cross_shard_tags | {tag for child, tag in tag_by_child.items() if child not in existing})
    children = tag_by_child | dict(rows_among(connection, _CHILDREN, scopes.c.parent, cross_shard_tags))
    if children:
        rows = [{"key": child, "parent": tag, "turns": 0} for child, tag in sorted(children.items())]
        upsert(connection, scopes, rows, {"turns": plus_one(scopes.c.turns)})
    # If an `existing` child now has 0 `turns`, the clean-up deleted it and the upsert above created it again. A child
    # may be created only under its parent's lock, so that lock is taken now.
    # Locking the parent this late breaks the lock order and may deadlock, in which case the transaction is retried.
    counts = dict(rows_among(connection, _LOCK_COUNTS, scopes.c.key, existing))
    groups.lock(connection, {tag_by_child[child] for child, count in counts.items() if not count})


@functools.lru_cache(maxsize=16384)
def _child_key(tag: str, shard: str) -> str:
    return hashlib.blake2b(f"{tag} {shard}".encode(), digest_size=16).hexdigest()


def _delete(connection: sa.Connection, unused: dict[str, LabelSet]) -> None:
    # A claim locks all of `_tags_to_lock(label_set)`, so locking one of those tags blocks new claims with that set.
    _lock(connection, _NO_SHARD, set(), {_tags_to_lock(label_set)[0] for label_set in unused.values()})
    for keys in chunks(sorted(key for key, _ in rows_among(connection, _UNUSED, kinds.c.key, unused))):
        connection.execute(kinds.delete().where(kinds.c.key.in_(keys)))
        connection.execute(kind_tags.delete().where(kind_tags.c.kind.in_(keys)))


def _insert(connection: sa.Connection, label_sets: dict[str, LabelSet]) -> None:
    stored_keys = {key for (key,) in rows_among(connection, sa.select(kinds.c.key), kinds.c.key, label_sets)}
    if new_keys := sorted(label_sets.keys() - stored_keys):
        # Use upserts, because another shard may be inserting the same label set.
        label_set_rows = [{"key": key, "description": encode(label_sets[key])} for key in new_keys]
        upsert(connection, kinds, label_set_rows, {"description": kinds.c.description})
        tags = _tags_to_index(connection, [label_sets[key] for key in new_keys])
        tag_rows = [{"tag": tag, "kind": key} for key in new_keys for tag in tags[label_sets[key]]]
        upsert(connection, kind_tags, tag_rows, {"kind": kind_tags.c.kind})


@functools.lru_cache(maxsize=16384)
def _decode(text: str) -> LabelSet:
    label_set = msgspec.json.decode(text, type=LabelSet)
    anti_affinity = tuple(map(topology_counts.interned, label_set.anti_affinity))
    return topology_counts.interned(LabelSet(label_set.project, label_set.labels, anti_affinity))


@functools.lru_cache(maxsize=4096)
def _tags_to_lock(label_set: LabelSet) -> Sequence[str]:
    """Return the tags that a claim locks in its own shard.

    They are the "has" tags for the claim's labels and for the first requirement of each of its anti-affinity terms.

    The clean-up blocks new claims by locking one of these tags, so it must compute the same tags as a claim does. The
    tags therefore must not depend on which labels are rare at the moment.
    """
    avoided = (key for term in label_set.anti_affinity for key in index_keys_by_requirement(term)[0])
    return [*_label_tags(label_set), *(_tag_key("has", key) for key in avoided)]


def _tags_to_index(connection: sa.Connection, label_sets: Collection[LabelSet]) -> dict[LabelSet, list[str]]:
    terms = {term for label_set in label_sets for term in label_set.anti_affinity}
    # Each term is indexed by its rarest requirement. To judge rarity, count "shuns" tags as well as "has" tags.
    # Otherwise a label that no instance has yet would keep looking rare, however many terms were indexed by it.
    counts = _count_label_sets(connection, terms, label_sets, ("has", "shuns"))
    tags = {}
    for label_set in label_sets:
        avoided = {key for term in label_set.anti_affinity for key in rarest_index_keys(term, counts.__getitem__)}
        counts.update(avoided)
        tags[label_set] = sorted({*_label_tags(label_set), *(_tag_key("shuns", key) for key in avoided)})
    return tags


def _label_tags(label_set: LabelSet) -> Iterable[str]:
    return (_tag_key("has", key) for key in index_keys_of_labels(label_set))


def _tags_covering_terms(
    connection: sa.Connection, terms: Collection[AffinityTerm], new_label_sets: Iterable[LabelSet]
) -> set[str]:
    """Return a set of tags such that every instance that matches one of the terms has at least one of the tags."""
    counts = _count_label_sets(connection, terms, new_label_sets, ("has",))
    return {_tag_key("has", key) for term in terms for key in rarest_index_keys(term, counts.__getitem__)}


def _count_label_sets(
    connection: sa.Connection,
    terms: Iterable[AffinityTerm],
    new_label_sets: Iterable[LabelSet],
    relations: Sequence[str],
) -> Counter[LabelIndexKey]:
    """Count the stored and the new label sets by index key, for the terms that have several requirements."""
    keys_by_term = (requirements for requirements in map(index_keys_by_requirement, terms) if len(requirements) > 1)
    if not (keys := {key for requirements in keys_by_term for requirement in requirements for key in requirement}):
        return Counter()
    counts = Counter(key for label_set in new_label_sets for key in index_keys_of_labels(label_set))
    key_of_tag = {_tag_key(relation, key): key for key in keys for relation in relations}
    for tag, count in _count_rows(connection, key_of_tag).items():
        counts[key_of_tag[tag]] += count
    return counts


def _count_rows(connection: sa.Connection, tags: Iterable[str]) -> dict[str, int]:
    """Count the rows of each tag in `kind_tags`, up to a limit."""
    counts: dict[str, int] = {}
    for chunk in chunks(sorted(tags), _COUNTED_AT_ONCE // 4):
        remaining = list(chunk)
        while remaining:
            counted = dict(connection.execute(_ROW_COUNTS, {"tags": remaining}).all())
            counts |= counted
            if sum(counted.values()) < _COUNTED_AT_ONCE:
                break
            # The limit cut the last tag's rows short. Count that tag again, unless it reached the limit by itself.
            last = remaining.index(max(counted))
            remaining = remaining[last + 1 if len(counted) == 1 else last :]
    return counts


@functools.lru_cache(maxsize=16384)
def _tag_key(relation: str, key: LabelIndexKey) -> str:
    return digest_of((relation, key))


@functools.lru_cache(maxsize=4096)
def _key(label_set: LabelSet) -> str:
    return digest_of(label_set)
