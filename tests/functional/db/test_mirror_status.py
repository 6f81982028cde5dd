"""Tests the cache of the mirror's status, which every request reads in Nova mode."""

import threading
from concurrent.futures import ThreadPoolExecutor

from harness.deployments import wait_until
from shardsched.db.mirror.state import MirrorState
from shardsched.model.errors import Unreachable

CALLERS = 16


class _UnreachableDatabase:
    def __init__(self):
        self.reads, self.timed_out = 0, threading.Event()

    def read(self, _work):
        self.reads += 1
        self.timed_out.wait(60)
        raise Unreachable("cannot reach the database")


def test_callers_that_wait_for_an_unreachable_database_share_its_timeouts():
    database = _UnreachableDatabase()
    state = MirrorState(database)
    with ThreadPoolExecutor(1 + CALLERS) as pool:
        calls = [pool.submit(state.cached_status, 1)]
        wait_until(lambda: database.reads, "the first read")
        calls += [pool.submit(state.cached_status, 1) for _ in range(CALLERS)]
        wait_until(lambda: len(state._refresh_cache._items) == CALLERS, "the other callers")
        database.timed_out.set()
    assert all(isinstance(call.exception(), Unreachable) for call in calls)
    assert database.reads == 2
