"""Tests how the history tells Nova's moves apart, when the mirror is behind Nova's databases."""

from contextlib import closing

from shardsched.adapters.nova.mirror.service_check import ServiceChecker
from shardsched.adapters.nova.scheduling import operations
from stack.fleet import uuid_of
from stack.mirrored import two_cells


def test_an_evacuation_is_told_from_a_live_migration_by_the_state_of_its_source(quick_mirror_of):
    mirror = quick_mirror_of(two_cells())
    with closing(ServiceChecker(mirror.settings.nova)) as checker:

        def operation_after(change):
            mirror.sql("cell1", f"UPDATE services SET {change} WHERE host = 'a'")
            return operations.identify_move_without_alternates(mirror.ledger, checker, "a").name

        assert operation_after("forced_down = 1") == "evacuate"
        assert operation_after("disabled = 1") == "evacuate"
        mirror.run_pass()
        assert operation_after("forced_down = 0") == "live-migrate"
        mirror.sql("cell1", "UPDATE services SET last_seen_up = '2001-01-01' WHERE host = 'a'")
        mirror.run_pass()
        assert operation_after("disabled = 0") == "evacuate"
        assert operations.identify_move_without_alternates(mirror.ledger, checker, "gone") == ("move", "gone")


def test_the_source_that_nova_names_is_preferred_to_the_mirrors(quick_mirror_of):
    mirror = quick_mirror_of(two_cells())
    migration, resize = mirror.request(uuid_of("on-a"), source_host="a"), mirror.request(uuid_of("on-a"))
    assert operations.identify_move_with_alternates(mirror.ledger, migration, "b") == ("migrate", "b")
    assert operations.identify_move_with_alternates(mirror.ledger, migration, None) == ("migrate", "a")
    assert operations.identify_move_with_alternates(mirror.ledger, resize, None) == ("resize", "a")
