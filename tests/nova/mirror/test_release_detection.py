"""The sync detects the controllers' release from the rows that each stage of an upgrade leaves in the databases."""

import json

import pytest

from harness.servers import free_port
from shardsched.adapters.nova.releases import CloudRelease
from stack.clients import eventually
from stack.fleet import Host
from stack.mirrored import new_uuid
from stack.releases import UNDER_TEST

NOW, LONG_AGO = "UTC_TIMESTAMP()", "'2001-01-01'"
TRAIT = "COMPUTE_SECURITY_TPM_TIS"


class Upgrade:
    """Writes what services of other releases would have written."""

    def __init__(self, fleet):
        self._fleet = fleet

    def execute(self, database, statement, *values):
        with self._fleet.connect(database) as connection:
            connection.exec_driver_sql(statement, values)

    def controllers(self, *versions, binary="nova-conductor"):
        self.execute("cell0", "DELETE FROM services")
        insert = "INSERT INTO services (host, `binary`, version, report_count, deleted) VALUES (%s, %s, %s, 1, 0)"
        for version in versions:
            self.execute("cell0", insert, f"controller{version}", binary, version)

    def store_spec(self, text, when):
        insert = f"INSERT INTO request_specs (instance_uuid, spec, created_at) VALUES (%s, %s, {when})"
        self.execute("api", insert, new_uuid(), text)

    def boot(self, version, when):
        image = {"nova_object.data": {"properties": {"nova_object.version": version}}}
        self.store_spec(json.dumps({"nova_object.data": {"image": image}}), when)

    def hide_trait(self):
        self.execute("placement", "UPDATE traits SET name = 'HIDDEN' WHERE name = %s", TRAIT)


@pytest.fixture
def upgrade(fleet):
    upgrade = Upgrade(fleet)
    yield upgrade
    upgrade.execute("placement", "UPDATE traits SET name = %s WHERE name = 'HIDDEN'", TRAIT)
    fleet.record_release()


def computes(*versions):
    return [Host(f"host{n}", f"cell{n + 1}", service={"version": version}) for n, version in enumerate(versions)]


def release_of(mirror):
    return CloudRelease.among(mirror.run_pass().nova_releases)


def test_the_release_under_test_is_detected(quick_mirror_of):
    assert quick_mirror_of([Host("a")]).cloud.overview().release == (UNDER_TEST, UNDER_TEST)


def test_the_newest_controller_counts_and_old_cells_do_not(upgrade, quick_mirror_of):
    upgrade.controllers(68)
    mirror = quick_mirror_of(computes(68, 67))
    assert release_of(mirror) == (31, 31)
    upgrade.controllers(68, 70, binary="nova-osapi_compute")
    eventually(lambda: release_of(mirror) == (32, 32))
    upgrade.controllers(68, 72)
    eventually(lambda: release_of(mirror) == (33, 33))
    assert mirror.run_pass().warnings == ()


def test_29_and_30_are_told_apart_by_placement_and_the_last_boot(upgrade, quick_mirror_of):
    upgrade.controllers(67)
    upgrade.boot("1.37", LONG_AGO)
    mirror = quick_mirror_of(computes(67))
    # Placement has been upgraded, and no boot since then shows whether Nova has.
    assert str(release_of(mirror)) == "Nova 29 (2024.1) or 30 (2024.2)"
    upgrade.boot("1.37", NOW)
    assert release_of(mirror) == (29, 29)
    upgrade.store_spec("not JSON", NOW)
    assert release_of(mirror) == (29, 30)
    upgrade.hide_trait()
    assert release_of(mirror) == (29, 29)
    upgrade.boot("1.38", LONG_AGO)
    assert release_of(mirror) == (30, 30)


@pytest.mark.parametrize(("version", "followed"), [(66, 29), (99, 34)])
def test_an_unknown_release_is_treated_as_the_nearest_with_a_warning(upgrade, quick_mirror_of, version, followed):
    upgrade.controllers(version)
    upgrade.boot("1.36", NOW)
    findings = quick_mirror_of(computes(66)).run_pass()
    assert findings.nova_releases == (followed,)
    [warning] = findings.warnings
    assert f"service version {version} belongs to no release" in warning


def test_without_cell0_the_computes_give_the_oldest_possible_release(quick_mirror_of):
    unreachable = {"database": {"connection": f"mysql+pymysql://nova@127.0.0.1:{free_port()}/cell0"}}
    assert release_of(quick_mirror_of(computes(70, 72), settings=unreachable)) == (32, 34)


def test_the_option_overrides_detection_and_is_reported_when_it_is_outdated(upgrade, quick_mirror_of):
    upgrade.controllers(70)
    findings = quick_mirror_of(computes(68), settings={"DEFAULT": {"nova_release": 31}}).run_pass()
    assert findings.nova_releases == (31,)
    assert findings.warnings == ("nova_release is 31, but the cloud runs Nova 32 (2025.2)",)
