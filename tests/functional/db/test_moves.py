"""The stored moves let only one of several runs act on each state."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from shardsched.db.migrations.migrate import sync
from shardsched.db.moves import MoveStore
from shardsched.db.sql.database import Database
from shardsched.model.reports.moves import MoveRecord, MoveStatus


@pytest.fixture
def moves(database_url):
    sync(database_url)
    with closing(Database(database_url)) as database:
        yield MoveStore(database)


def record(seen, instance):
    hosts = {"source": "a", "destination": "b", "cell": "cell"}
    times = {"started_at": seen.read_at, "deadline": seen.read_at + 600}
    fields = {"reason": "drain", "detail": "", "is_live": True, "previous_migration": 0}
    return MoveRecord(id=seen.next_id, instance=instance, **hosts, **times, **fields)


def test_of_the_runs_that_read_the_same_state_one_starts_confirms_and_ends_a_move(moves):
    seen = moves.since(0)
    with ThreadPoolExecutor(6) as pool:
        added = list(pool.map(lambda instance: moves.add(record(seen, instance)), "uvwxyz"))
        assert added.count(True) == 1
        assert moves.since(0).open == [record(seen, "uvwxyz"[added.index(True)])]
        assert list(pool.map(lambda _: moves.try_reserve_call(seen.next_id, 600), range(6))).count(True) == 1
    moves.end(seen.next_id, MoveStatus.COMPLETED)
    moves.end(seen.next_id, MoveStatus.FAILED, "too late")
    after = moves.since(seen.read_at)
    assert ([move.status for move in after.records], after.open) == ([MoveStatus.COMPLETED], [])
    assert moves.since(after.read_at + 1).records == []
    assert moves.add(record(after, "u"))
