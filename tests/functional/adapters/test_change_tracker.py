"""Tests the detection of a table's changes from the sums of its row hashes."""

import random
from typing import NamedTuple

import pytest
import sqlalchemy as sa

from shardsched.adapters.nova.mirror.readers.change_tracker import TableCache

THINGS = sa.Table(
    "things",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("near", sa.String(8)),
    sa.Column("far", sa.String(8)),
    sa.Column("deleted", sa.Integer),
)


class Thing(NamedTuple):
    id: int
    hash: int
    near: str | None
    far: str | None


@pytest.mark.parametrize("row_type", [None, Thing])
@pytest.mark.parametrize("server", ["mariadb", "postgresql"])
def test_a_table_cache_follows_any_edits_and_fetches_only_changed_rows(server, row_type, request):
    engine = sa.create_engine(request.getfixturevalue(server).new_database(), poolclass=sa.NullPool)
    THINGS.create(engine)
    copy = TableCache(THINGS.c.id, [THINGS.c.near, THINGS.c.far], THINGS.c.deleted == 0, row_type=row_type)
    generator, live = random.Random(1), {}
    # Some ids share a bucket, and they arrive in random order.
    ids = [base + 2039 * step for base in range(1, 6) for step in range(4)]
    with engine.connect() as connection:
        for _ in range(150):
            before = dict(live)
            for key in generator.sample(ids, generator.randint(0, 4)):
                connection.execute(THINGS.delete().where(THINGS.c.id == key))
                live.pop(key, None)
                if generator.random() < 0.8:
                    pair, deleted = (
                        generator.choice([("x", None), (None, "x"), ("x", '"é\\,\n')]),
                        generator.random() < 0.2,
                    )
                    connection.execute(THINGS.insert().values((key, *pair, int(deleted))))
                    live |= {} if deleted else {key: pair}
            _, fetched = copy.update(copy.read_changes(connection, {}))
            assert {key: (row.near, row.far) for key, row in copy.rows.items()} == live
            assert {row.id for row in fetched} == {key for key in live if live[key] != before.get(key)}
