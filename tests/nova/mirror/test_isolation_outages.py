"""An isolated shard stays protected while the mirror is empty or stale."""

import time

import pytest

from shardsched.adapters.nova.rpc.readiness import NovaReadiness
from shardsched.adapters.nova.scheduling.destination_selector import SelectCall
from shardsched.adapters.nova.scheduling.placement_backend import PlacementBackend
from shardsched.db.mirror.state import StaleMirror
from stack.fleet import Aggregate, Host
from stack.mirrored import small


@pytest.fixture
def mirror(quick_mirror_of):
    isolated = Aggregate("licensed", ["a"], {"shard": "licensed", "shardsched:isolated": "true"})
    return quick_mirror_of([Host(name, resources=small()) for name in "ab"], [isolated])


def test_an_emptied_mirror_does_not_make_it_safe_to_step_back(mirror):
    readiness = NovaReadiness(mirror.ledger, None, lambda: mirror.settings)
    readiness._check_mirror()
    assert readiness.nova_scheduler_would_break_isolation

    mirror.sql("api", "DELETE FROM aggregate_metadata")
    mirror.run_pass()
    mirror.in_ledger("UPDATE mirror SET finished = 0")
    readiness._check_mirror()
    assert readiness.nova_scheduler_would_break_isolation

    mirror.run_pass()
    readiness._check_mirror()
    assert not readiness.nova_scheduler_would_break_isolation


def test_a_probe_does_not_show_the_syncs_error(mirror):
    mirror.ledger.mirror.record_error(mirror.sync.owner, "Access denied for user 'nova'")
    [problem] = NovaReadiness(mirror.ledger, None, lambda: mirror.settings)._check_mirror()
    assert ("its sync is failing" in problem.message, "Access denied" in problem.message) == (True, False)


def test_no_request_is_placed_while_an_aggregate_change_cannot_be_copied(mirror):
    backend = PlacementBackend(mirror.ledger, None, None, None, "nova", wake_sync=lambda: None)
    backend.aggregates_changed()
    for _ in range(2):
        with pytest.raises(StaleMirror):
            backend.translate(SelectCall(None, None, "req", None, None, False, time.monotonic() + 0.1, "req"))
