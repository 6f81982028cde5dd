"""Counting what projects hold, and holding them to their quotas.

There is no running total, which every release would have to keep right, under whatever configuration it had. Each claim
of a project has a `tally`: a digest of the project, then one of the amounts. So one range of an index counts a
project's claims by size, whenever they were made, and a project with no quota takes no lock and costs no statement.
"""

import functools
import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Final

import sqlalchemy as sa

from shardsched.db.affinity import groups
from shardsched.db.claims.records import TARGET_SLOT
from shardsched.db.documents import decode_note, decode_shape
from shardsched.db.schema import claims
from shardsched.model.quotas import Quotas, QuotaUsage, binding
from shardsched.model.request import Request

_DIGITS: Final = 16

_SIZES = (
    sa.select(claims.c.tally, sa.func.count().label("times"), sa.func.min(claims.c.instance).label("example"))
    .where(claims.c.tally.between(sa.bindparam("first"), sa.bindparam("last")))
    .group_by(claims.c.tally)
    .subquery()
)
# One statement, so that a change which rewrites a claim meanwhile is counted once.
_HELD = sa.select(_SIZES.c.tally, _SIZES.c.times, claims.c.slot, claims.c.request, claims.c.note).join_from(
    _SIZES, claims, (claims.c.instance == _SIZES.c.example) & (claims.c.tally == _SIZES.c.tally)
)


def tally(project: str | None, amounts: Mapping[str, int]) -> str | None:
    return project and _digest(project) + _digest(tuple(sorted(amounts.items())))


def read(connection: sa.Connection, quotas: Quotas) -> QuotaUsage:
    return QuotaUsage(quotas, {project: _held(connection, project) for project in quotas})


def lock(connection: sa.Connection, quotas: Quotas, requests: Sequence[Request]) -> QuotaUsage:
    """The budget of the requests' projects, to which no other transaction can now add. Take it after the groups."""
    limits = binding(quotas, requests)
    groups.lock(connection, [f"quota:{_digest(project)}" for project in limits])
    return read(connection, limits)


def objection(connection: sa.Connection, quotas: Quotas, requests: Sequence[Request]) -> str | None:
    """Why the requests, taken as a whole, are over quota. If they are not, that holds until this transaction ends."""
    return lock(connection, quotas, requests).objection(requests)


def _held(connection: sa.Connection, project: str) -> Counter[str]:
    span = {"first": _digest(project) + "0" * _DIGITS, "last": _digest(project) + "f" * _DIGITS}
    held: Counter[str] = Counter()
    for size in {row.tally: row for row in connection.execute(_HELD, span).all()}.values():
        each = decode_note(size.note).growth if size.slot == TARGET_SLOT else decode_shape(size.request).resources
        held.update({name: amount * size.times for name, amount in each.items()})
    return held


@functools.lru_cache(maxsize=4096)
def _digest(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=_DIGITS // 2).hexdigest()
