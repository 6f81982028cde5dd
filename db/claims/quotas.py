"""Counts each project's usage, and enforces its quota.

No running total is stored, because every process, even one with no quotas configured, would have to update it whenever
it released a claim. Instead each claim has an indexed `tally` column, which is a digest of its project followed by a
digest of its resource amounts. A scan of one range of that index counts a project's claims, grouped by their amounts. A
project without a quota needs no lock and no query.
"""

import functools
import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Final

import sqlalchemy as sa

from shardsched.db.affinity import groups
from shardsched.db.claim_states import TARGET_SLOT
from shardsched.db.documents import decode_claim_request, decode_note
from shardsched.db.schema import claims
from shardsched.model.quotas import Quotas, QuotaUsage, applicable_quotas
from shardsched.model.requests.request import Request

_DIGEST_DIGITS: Final = 16

# A size is one combination of resource amounts. For each size in a project, select the number of claims and one example
# instance. The amounts are then read from the example's claim, because `tally` has only their digest.
_SIZES = (
    sa.select(claims.c.tally, sa.func.count().label("claim_count"), sa.func.min(claims.c.instance).label("example"))
    .where(claims.c.tally.between(sa.bindparam("first"), sa.bindparam("last")))
    .group_by(claims.c.tally)
    .subquery()
)
# Read the usage in one statement, so that a claim which is rewritten meanwhile is counted once.
_USAGE = sa.select(_SIZES.c.tally, _SIZES.c.claim_count, claims.c.slot, claims.c.request, claims.c.note).join_from(
    _SIZES, claims, (claims.c.instance == _SIZES.c.example) & (claims.c.tally == _SIZES.c.tally)
)


def tally(project: str | None, amounts: Mapping[str, int]) -> str | None:
    """Return the value of a claim's `tally` column, which is a digest of its project and a digest of its amounts."""
    return project and _digest(project) + _digest(tuple(sorted(amounts.items())))


def read(connection: sa.Connection, quotas: Quotas) -> QuotaUsage:
    return QuotaUsage(quotas, {project: _project_usage(connection, project) for project in quotas})


def lock_and_read(connection: sa.Connection, quotas: Quotas, requests: Sequence[Request]) -> QuotaUsage:
    """Lock the requests' projects until the commit, and read their usage.

    To avoid deadlocks, lock any server groups before this call.
    """
    limits = applicable_quotas(quotas, requests)
    # `groups.lock` locks any key, not only that of a server group.
    groups.lock(connection, [f"quota:{_digest(project)}" for project in limits])
    return read(connection, limits)


def find_excess(
    connection: sa.Connection, quotas: Quotas, requests: Sequence[Request], leaving: Sequence[Request] = ()
) -> str | None:
    """Return a message if the requests together would exceed a quota.

    One instance of each request in `leaving` is counted as already gone. The projects stay locked until the commit.
    """
    usage = lock_and_read(connection, quotas, requests)
    usage.free(leaving)
    return usage.find_excess(requests)


def is_charged_to(project: str) -> sa.ColumnElement[bool]:
    return claims.c.tally.between(*_tally_range(project))


def _tally_range(project: str) -> tuple[str, str]:
    """Return the lowest and the highest `tally` that a claim of the project can have."""
    return _digest(project) + "0" * _DIGEST_DIGITS, _digest(project) + "f" * _DIGEST_DIGITS


def _project_usage(connection: sa.Connection, project: str) -> Counter[str]:
    first, last = _tally_range(project)
    # An example instance can have two claims with the same tally, so the query can return a size twice.
    row_by_tally = {row.tally: row for row in connection.execute(_USAGE, {"first": first, "last": last}).all()}
    usage: Counter[str] = Counter()
    for row in row_by_tally.values():
        # The destination of a move counts only for the amounts by which the instance grows.
        amounts = (
            decode_note(row.note).growth if row.slot == TARGET_SLOT else decode_claim_request(row.request).resources
        )
        usage.update({name: amount * row.claim_count for name, amount in amounts.items()})
    return usage


@functools.lru_cache(maxsize=4096)
def _digest(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=_DIGEST_DIGITS // 2).hexdigest()
