"""The index from labels to claims.

Instances that rules cannot tell apart are of one kind, and a claim names its kind. A kind is listed under each tag
that it has, and under each that its anti-affinity shuns, so finding either side of a rule costs what matches.
"""

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Final

import msgspec
import sqlalchemy as sa

from shardsched.db.affinity import label_locks
from shardsched.db.documents import encode
from shardsched.db.schema import claims, kind_tags, kinds
from shardsched.db.sql.database import Database, chunks, rows_among
from shardsched.db.sql.dialects import upsert
from shardsched.model.labels.topology_counts import (
    AffinityTerm,
    LabelIndexKey,
    LabelSet,
    index_keys_of_labels,
    index_keys_of_term,
    interned,
    label_set_of,
    required_affinity,
    required_anti_affinity,
    term_of,
)
from shardsched.model.request import HOST, Request, digest_of

_FORGOTTEN_AT_ONCE: Final = 1000
# Adoption breaks no rule by racing. It takes lanes only so that its kinds are not forgotten meanwhile.
_ADOPTION: Final = ""

_LISTED = sa.select(kinds.c.key, kinds.c.description).join_from(kind_tags, kinds, kind_tags.c.kind == kinds.c.key)
_UNUSED = sa.select(kinds.c.key, kinds.c.description).where(~sa.exists().where(claims.c.kind == kinds.c.key))


def key_of(request: Request) -> str | None:
    kind = label_set_of(request) if request.labels or request.anti_affinity else None
    return None if kind is None else _key(kind)


def enter(connection: sa.Connection, requests: Iterable[Request], shard: str | None) -> None:
    """Take the scopes of the requests' labels and hard rules, and list their kinds. With no shard, for adoption."""
    concerned = [request for request in requests if request.has_neighbours]
    stated = {kind for request in concerned if (kind := label_set_of(request))}
    reaching = {question for request in concerned for question in _reaching(request)} if shard else ()
    if stated or reaching:
        here = {scope for kind in stated for scope in _scopes(kind)}
        label_locks.lock(connection, shard or _ADOPTION, here, set(_having(reaching)))
        _list(connection, {_key(kind): kind for kind in stated})


def concerning(
    connection: sa.Connection, questions: Iterable[AffinityTerm], asking: Iterable[LabelSet]
) -> dict[str, LabelSet]:
    """By key, the kinds that may answer the questions, and those that may shun the kinds that are asking."""
    tags = {*_having(questions), *(_tag_key("shuns", tag) for kind in asking for tag in index_keys_of_labels(kind))}
    return {key: _decode(text) for key, text in rows_among(connection, _LISTED, kind_tags.c.tag, list(tags))}


def forget_unused(database: Database) -> None:
    if unused := database.read(lambda connection: connection.execute(_UNUSED.limit(_FORGOTTEN_AT_ONCE)).all()):
        database.write(lambda connection: _forget(connection, {key: _decode(text) for key, text in unused}))


def _forget(connection: sa.Connection, unused: dict[str, LabelSet]) -> None:
    # A claim of a kind holds all of its scopes, so any one of them keeps it out.
    label_locks.lock(connection, _ADOPTION, set(), {_scopes(kind)[0] for kind in unused.values()})
    for keys in chunks(sorted(key for key, _ in rows_among(connection, _UNUSED, kinds.c.key, list(unused)))):
        connection.execute(kinds.delete().where(kinds.c.key.in_(keys)))
        connection.execute(kind_tags.delete().where(kind_tags.c.kind.in_(keys)))


def _list(connection: sa.Connection, stated: dict[str, LabelSet]) -> None:
    known = {key for (key,) in rows_among(connection, sa.select(kinds.c.key), kinds.c.key, list(stated))}
    if new := sorted(stated.keys() - known):
        # Another shard may be listing the same kind.
        described = [{"key": key, "description": encode(stated[key])} for key in new]
        upsert(connection, kinds, described, {"description": kinds.c.description})
        tagged = [{"tag": tag, "kind": key} for key in new for tag in _listed_under(stated[key])]
        upsert(connection, kind_tags, tagged, {"kind": kind_tags.c.kind})


def _reaching(request: Request) -> Sequence[AffinityTerm]:
    """The hard rules that a claim in another shard could break. A host is in one shard."""
    return [
        *required_affinity(request),
        *(question for question in required_anti_affinity(request) if question.over != HOST),
        *(term_of(request, rule) for rule in request.spread if rule.selector and not rule.soft),
    ]


@functools.lru_cache(maxsize=16384)
def _decode(text: str) -> LabelSet:
    kind = msgspec.json.decode(text, type=LabelSet)
    return interned(LabelSet(kind.project, kind.labels, tuple(map(interned, kind.shuns))))


@functools.lru_cache(maxsize=4096)
def _scopes(kind: LabelSet) -> Sequence[str]:
    return [*(_tag_key("has", tag) for tag in index_keys_of_labels(kind)), *_having(kind.shuns)]


def _listed_under(kind: LabelSet) -> Collection[str]:
    shunned = {_tag_key("shuns", tag) for question in kind.shuns for tag in index_keys_of_term(question)}
    return sorted(shunned | {_tag_key("has", tag) for tag in index_keys_of_labels(kind)})


def _having(questions: Iterable[AffinityTerm]) -> Iterable[str]:
    return (_tag_key("has", tag) for question in questions for tag in index_keys_of_term(question))


@functools.lru_cache(maxsize=16384)
def _tag_key(relation: str, tag: LabelIndexKey) -> str:
    return digest_of((relation, tag))


@functools.lru_cache(maxsize=4096)
def _key(kind: LabelSet) -> str:
    return digest_of(kind)
