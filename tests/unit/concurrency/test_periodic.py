"""Periodic tasks on real threads."""

import threading

from shardsched.concurrency.periodic import PeriodicTasks
from shardsched.model.errors import Unreachable


def test_a_task_keeps_running_after_errors_and_a_repeated_error_is_logged_once(caplog):
    errors, recovered = [Unreachable("down"), Unreachable("down"), KeyError("bug")], threading.Event()

    def task():
        if errors:
            raise errors.pop(0)
        recovered.set()

    tasks = PeriodicTasks()
    tasks.start("read", 0.01, task)
    assert recovered.wait(60)
    assert tasks.stop()
    logged = [(record.getMessage(), bool(record.exc_info)) for record in caplog.records]
    assert logged == [("Cannot read: down", False), ("Cannot read: 'bug'", True)]


def test_a_blocked_task_delays_no_other_task_and_is_reported_by_stop():
    blocked, unblock, ran = threading.Event(), threading.Event(), threading.Event()
    tasks = PeriodicTasks()
    tasks.start("block", 3600, lambda: (blocked.set(), unblock.wait(60)), run_at_once=True)
    assert blocked.wait(60)
    tasks.start("run", 0.01, ran.set)
    assert ran.wait(60)
    assert not tasks.stop(0.01)
    unblock.set()
    assert tasks.stop()
