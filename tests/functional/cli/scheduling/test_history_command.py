import base64
import json
import time
import zlib
from contextlib import closing

import msgspec
import pytest
import sqlalchemy as sa

from harness.deployments import host, request, wait_until
from shardsched.api.validation.requests import parse_request
from shardsched.cli.main import main
from shardsched.db import schema
from shardsched.model.errors import ErrorCode
from shardsched.model.reports.history import Operation
from shardsched.router.router import Router
from shardsched.shards.local import LocalWorkers

BIG, SMALL = {"name": "big"}, {"name": "small"}


def with_a_night_of_requests(cloud):
    cloud.client.report({"hosts": [host("a", 8), host("b", 8)]})
    cloud.client.schedule_many(
        [
            request("web", id="req-1", flavor=SMALL, project="shop", host="a"),
            request("db-1", vcpu=99, id="req-2", flavor=BIG, project="shop"),
            request("db-2", vcpu=99, id="req-3", flavor=BIG, project="lab"),
            request("far", id="req-4", flavor=SMALL, project="lab", zone="az9"),
        ]
    )
    cloud.client.schedule(request("web", vcpu=2, id="req-5"))
    cloud.client.move("web", id="req-6")
    cloud.client.why("req-6")  # This makes the router write its history.
    return cloud


def listed(cloud, capsys, *arguments):
    assert main(cloud.arguments("history", "--format", "json", *arguments)) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_filters_select_requests(deploy, database_url, capsys):
    cloud = with_a_night_of_requests(deploy(database_url))

    def numbers(*arguments):
        return [int(row["request_id"][-1]) for row in listed(cloud, capsys, *arguments)]

    assert numbers() == numbers("--since", "1h") == numbers("--since", "2020-01-01 22:00:00 UTC") == [1, 2, 3, 4, 5, 6]
    assert numbers("--refused") == [2, 3, 4, 5]
    assert numbers("--project", "lab") == [3, 4]
    assert numbers("--refused", "--flavor", "big", "--flavor", "small", "--project", "lab", "--limit", "1") == [4]
    assert numbers("--until", "1h") == numbers("--since", "2999-01-01") == []


def test_each_record_has_its_cause_zone_and_source_host(deploy, capsys):
    rows = listed(with_a_night_of_requests(deploy()), capsys)
    assert [row["cause"] for row in rows] == [None, "VCPU", "VCPU", "zone", "conflict", None]
    assert rows[3]["zone"] == "az9"
    assert (rows[5]["operation"], rows[5]["source_host"]) == ("move", "a")


def test_the_summary_counts_requests_that_the_list_leaves_out(deploy, capsys):
    assert main(with_a_night_of_requests(deploy()).arguments("history", "--limit", "1")) == 0
    rows, causes, totals = (part.splitlines() for part in capsys.readouterr().out.split("\n\n"))
    assert rows[1].split()[3:] == ["req-6", "web", "move", "small", "shop", "-", "moving", "b,", "from", "a"]
    assert causes[1].split()[:6] == ["2", "VCPU", "default", "big", "shop,", "lab"]
    assert [line.split()[1] for line in causes[2:]] == ["zone", "conflict"]
    assert totals[0].startswith("6 requests from")
    assert totals[0].endswith(": 4 refused or failed.")


def test_a_queued_request_that_timed_out_is_listed(deploy, capsys):
    cloud = deploy(config="[queue]\ngang_timeout = 1\n")
    cloud.client.submit([request("job", id="req-1", flavor=BIG, gang={"name": "g", "size": 2})])
    [row] = wait_until(lambda: listed(cloud, capsys, "--refused", "--flavor", "big"), "the gang to time out")
    assert (row["cause"], row["ticket"]["status"]) == ("deadline_exceeded", "timed_out")


def test_a_full_history_warns_that_the_period_may_be_incomplete(deploy, capsys):
    cloud = with_a_night_of_requests(deploy(config="[router]\nhistory_size = 2\n"))
    assert main(cloud.arguments("history", "--since", "12h")) == 0
    assert "may have been deleted, because the history is full" in capsys.readouterr().err


def test_an_entry_of_an_earlier_release_is_listed_once_even_if_it_was_written_twice(deploy, capsys):
    cloud = deploy()
    failure = {"status": "error", "error": "overloaded", "message": "busy"}
    entry = ["req-1", ["web"], {"VCPU": 1}, None, None, 1e9, 0.1, [None, "", []], [], failure, "schedule"]
    packed = base64.b64encode(zlib.compress(msgspec.msgpack.encode([entry]))).decode()
    with sa.create_engine(cloud.database_url, poolclass=sa.NullPool).begin() as connection:
        connection.execute(
            schema.history.insert(), [{"instances": 1, "refusals": 0, "checksums": "", "entries": packed}] * 2
        )
    [row] = listed(cloud, capsys, "--refused")
    assert (row["cause"], row["zone"]) == ("overloaded", None)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["--since", "yesterday"], "expected an age such as 12h"),
        (["--since", "0001-01-01T00:00+05:00"], "expected an age such as 12h"),
        (["--since", "1h", "--until", "2h"], "is later than --until"),
    ],
)
def test_a_bad_time_is_an_error(capsys, arguments, error):
    assert main(["history", *arguments]) == 2
    assert error in capsys.readouterr().err


def test_why_shows_what_was_asked_for(deploy, capsys):
    cloud = with_a_night_of_requests(deploy())
    assert main(cloud.arguments("why", "far")) == 0
    printed = capsys.readouterr().out
    assert "Flavor   small\nProject  lab\nZone     az9\n" in printed
    assert "none is in the zone 'az9'; the shard has no zones" in printed
    assert main(cloud.arguments("why", "req-6")) == 0
    assert "Source   a\n" in capsys.readouterr().out


def test_a_request_that_failed_after_a_host_was_chosen_is_not_called_placed(deploy, capsys):
    cloud = deploy()
    cloud.client.report({"hosts": [host("a")]})
    settings, wanted = cloud.loaded.settings, parse_request(request("web"))
    with (
        closing(LocalWorkers(cloud.ledger, settings)) as workers,
        closing(Router(settings.router, cloud.ledger, workers)) as router,
    ):
        tracked = router.track(wanted, Operation("boot"))
        tracked.schedule(wanted, time.monotonic() + 60)
        tracked.fail(ErrorCode.UNREACHABLE, "Placement does not answer")
        tracked.end()
    assert main(cloud.arguments("why", "web")) == 0
    printed = capsys.readouterr().out
    assert "Result   unreachable" in printed
    assert "Shard default: chose a host" in printed
    assert "The request failed after that: Placement does not answer" in printed
    assert "placed" not in printed
