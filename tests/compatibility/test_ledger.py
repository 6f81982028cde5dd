"""A ledger that the first release wrote opens whole in the current code, on each database."""

import functools
import json

import pytest

from compatibility import ledger_contents as contents
from compatibility.answers import find_differences, read_everything, read_reports, repeat_requests
from compatibility.command_line import CommandLine, request
from compatibility.databases import Databases, count_values, run_sql
from compatibility.installations import OLD_SCHEMA
from compatibility.ledger_contents import CONFIG, NOVA_CONFIG
from compatibility.old_ledger import run_old_script, write_ledger
from shardsched.db import schema


class OldLedgers:
    """A native ledger and a Nova-mode ledger that the first release wrote, and its answers about them."""

    def __init__(self, old, current, databases, tmp_path_factory):
        self._current, self._databases, self._folders = current, databases, tmp_path_factory
        self.native_url, self.nova_url = databases.create(), databases.create()

        cli = self.command_line(old, CONFIG.format(url=self.native_url))
        write_ledger(cli)
        self.repeats = repeat_requests(cli)
        self.native_answers = read_everything(cli)

        cli = self.command_line(old, NOVA_CONFIG.format(url=self.nova_url))
        cli("db sync")
        run_old_script(cli, "write_nova_ledger.py")
        self.nova_answers = read_reports(cli)

    def command_line(self, installation, config):
        return CommandLine(installation, self._folders.mktemp("deployment"), config)

    def upgrade_copy(self, url, config, statements=()):
        """Copy a ledger, run SQL statements and `db sync` on the copy, and return the current command line for it."""
        url = self._databases.copy(url)
        for statement in statements:
            run_sql(url, statement)
        cli = self.command_line(self._current, config.format(url=url))
        cli.database_url = url
        [synced] = cli("db sync")
        assert synced["before"] == OLD_SCHEMA
        return cli


@pytest.fixture(scope="module", params=["sqlite", "mariadb", "postgresql"])
def ledgers(request, old, current, tmp_path_factory):
    server = None if request.param == "sqlite" else request.getfixturevalue(request.param)
    return OldLedgers(old, current, Databases(server, tmp_path_factory), tmp_path_factory)


@pytest.fixture
def cli(ledgers):
    """The current command line on an upgraded copy of the native ledger. The audit must find no fault at the end."""
    cli = ledgers.upgrade_copy(ledgers.native_url, CONFIG)
    yield cli
    assert cli("audit")[0]["faults"] == 0


def read_claim_kinds(url):
    """Describe each claim by its state, and by whether it expires, is provisional, or has Nova's terms."""
    kinds = set()
    for state, expires_at, holder, stored in run_sql(url, "SELECT state, expires_at, holder, request FROM claims"):
        flags = {"expiring": expires_at, "provisional": holder, "terms": "terms" in json.loads(stored)}
        kinds.add(" ".join([state, *filter(flags.get, flags)]))
    return kinds


def test_the_old_ledgers_have_every_kind_of_row(ledgers):
    native, nova = count_values(ledgers.native_url), count_values(ledgers.nova_url)
    # Only Nova mode fills these three columns.
    empty_columns = {column for column, count in native.items() if not count}
    assert empty_columns == {"aggregates.uuid", "claims.after_pass", "mirror.trouble"}
    assert all(nova[column] for column in empty_columns)

    assert read_claim_kinds(ledgers.native_url) == {
        *("placed", "placed provisional", "placed terms", "leased expiring", "held expiring terms"),
        *("target", "target provisional", "target expiring"),
    }
    assert read_claim_kinds(ledgers.nova_url) == {"placed", "target", "left", "held terms", "held expiring terms"}
    statuses = {ticket["status"] for ticket in ledgers.native_answers["outcome"]}
    assert statuses == {"gathering", "waiting", "placed", "cancelled", "timed_out", "error"}


def test_read_only_commands_give_the_same_answers(ledgers, cli):
    assert find_differences(ledgers.native_answers, read_everything(cli)) == []


def test_read_only_commands_give_the_same_answers_in_nova_mode(ledgers):
    cli = ledgers.upgrade_copy(ledgers.nova_url, NOVA_CONFIG)
    assert find_differences(ledgers.nova_answers, read_reports(cli)) == []


def test_repeats_get_the_same_hosts_and_claim_nothing(ledgers, cli):
    assert find_differences(ledgers.repeats, repeat_requests(cli)) == []
    assert find_differences(ledgers.native_answers["allocations"], cli("allocations")) == []
    assert cli.schedule(request("plain", vcpu=2)) == "conflict"
    assert cli.schedule(contents.RELEASED) == "conflict"


def test_old_claims_constrain_new_requests(cli):
    hosts = cli.hosts_by_instance()
    shop_request = functools.partial(request, project="shop")
    refused = [
        shop_request("web-3", group=contents.WEB_GROUP, host=hosts["web-1"]),
        shop_request("pair-3", group=contents.PAIR_GROUP, exclude=[hosts["pair-1"]]),
        shop_request("quorum-3", group=contents.RACK_GROUP, host_selector=f"rack={hosts['quorum-1'][0]}"),
        shop_request("limited-3", group=contents.LIMITED_GROUP, host="c1"),
        shop_request("noisy", labels={"app": "noisy"}, host="a2"),
        shop_request("api-4", labels={"app": "api"}, host_selector="rack", host="b2", spread=[contents.SPREAD]),
        request("reserved-capacity", host="reserved"),
        request("taken-device", host="numa-3", devices=[{"model": "nic"}]),
    ]
    errors = [decision.get("error") for decision in cli("schedule", documents=refused, status=1)]
    assert errors == ["no_valid_host"] * len(refused)
    assert cli.schedule(request("over-quota", vcpu=12, project="metered")) == "over_quota"
    assert cli.schedule(shop_request("pair-3", group=contents.PAIR_GROUP)) == [hosts["pair-1"]]


def test_old_moves_and_tickets_can_be_finished(cli):
    hosts = cli.hosts_by_instance()
    cli("confirm", "moving", "leased")
    cli("revert", "pinned-moving", "growing")
    cli("release", "victim-1", "victim-gang-1", "victim-gang-2", "filler", "blocker")
    cli("submit", documents=[request("gathering-2", host="spare", gang=contents.INCOMPLETE_GANG)])
    assert cli.ticket_statuses("preemptor", "reserving", "gang-1", "gang-2", "gathering-1") == ["placed"] * 5

    rows = [row for row in cli("allocations") if row["instance"] in ("moving", "leased", "pinned-moving", "growing")]
    assert [(row["instance"], row["host"], row["state"]) for row in rows] == [
        ("growing", "source", "placed"),
        ("leased", "source", "placed"),
        ("moving", "destination", "placed"),
        ("pinned-moving", hosts["pinned-moving"], "placed"),
    ]


def test_a_final_claim_from_nova_can_be_released_but_not_resized_or_moved(ledgers, cli):
    [row] = [row for row in ledgers.native_answers["allocations"] if row["request_id"] == "req-nova-placed"]
    used_before = cli.used_vcpus()
    assert cli("resize", row["instance"], "--set", "VCPU=3", status=1)[0]["error"] == "conflict"
    assert cli("move", row["instance"], status=1)[0]["error"] == "conflict"
    cli("release", row["instance"])
    assert cli.used_vcpus() == used_before | {row["host"]: used_before[row["host"]] - 2}


def test_old_claims_that_are_not_final_expire(ledgers):
    statements = [f"UPDATE {table} SET expires_at = expires_at - {2 * contents.DAY}" for table in ("claims", "holders")]
    cli = ledgers.upgrade_copy(ledgers.native_url, CONFIG, statements)
    cli("release", "no-such-instance")
    final_rows = [row for row in ledgers.native_answers["allocations"] if not row["expires_at"]]
    assert find_differences(final_rows, cli("allocations")) == []
    assert cli.used_vcpus()["destination"] == 2
    assert cli("audit")[0]["faults"] == 0


def test_the_first_release_refuses_an_upgraded_ledger(old, cli):
    result = old.run(*cli.options, "allocations")
    assert result.status != 0
    assert schema.REVISION in result.err


def test_the_migration_leaves_no_request_in_the_old_format(ledgers):
    cli = ledgers.upgrade_copy(ledgers.nova_url, NOVA_CONFIG)
    before, after = (
        [json.loads(text) for (text,) in run_sql(url, "SELECT request FROM claims")]
        for url in (ledgers.nova_url, cli.database_url)
    )
    assert sum("overrides" in each for each in after) == sum("terms" in each for each in before) > 0
    assert not any("terms" in each for each in after)
