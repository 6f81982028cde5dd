"""Reading every instance with what it asked for, for whatever would move some."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import sqlalchemy as sa

from shardsched.db.claims.records import ClaimState
from shardsched.db.documents import decode_shape
from shardsched.db.schema import claims
from shardsched.model.request import Request

_CLAIMS = sa.select(
    *(claims.c[name] for name in ("instance", "node_id", "request", "state", "excused", "group_key", "holder"))
).order_by(claims.c.instance, claims.c.slot)


class Lodger(NamedTuple):
    """One that is moving counts at its destination. It `is_settled` if no move, lease or hold is open for it.

    It `is_excused` if it was adopted, forced or mirrored. `leaving` is the node that it holds until its move ends.
    """

    instance: str
    request: Request
    node_id: int
    group_key: str | None
    is_settled: bool
    is_excused: bool
    leaving: int | None = None


def read(connection: sa.Connection) -> Iterator[Lodger]:
    shapes: dict[str, Request] = {}
    with connection.execute(_CLAIMS.execution_options(yield_per=10_000)) as rows:
        for instance, its in groupby(rows, lambda row: row.instance):
            found = list(its)
            last = max(found, key=lambda row: (row.state != ClaimState.LEFT, row.state != ClaimState.PLACED))
            request = shapes.get(last.request) or shapes.setdefault(last.request, decode_shape(last.request))
            is_settled = last.state == ClaimState.PLACED and last.holder is None
            left = next((row.node_id for row in found if row.state == ClaimState.PLACED and row is not last), None)
            yield Lodger(instance, request, last.node_id, last.group_key, is_settled, last.excused, left)
