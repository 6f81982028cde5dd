import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness.servers import free_port
from shardsched.conf.opts.registry import get_opts_by_section

COMMAND = [sys.executable, "-c", "import sys; from shardsched.cli.main import main; sys.exit(main())"]


def test_the_examples_in_the_help_work(run):
    examples = run("--help").out.split("SQLite):\n")[1].split("\n\n")[0]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(["sh", "-ec", examples], env=os.environ | {"PATH": path}, capture_output=True, check=True)
    assert done.stdout.endswith(b"Released 1 instance.\n")


def test_help_imports_no_library(run):
    done = subprocess.run([COMMAND[0], "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, check=True)
    assert not [name for name in (b"sqlalchemy", b"oslo_", b"numpy", b"rich", b"msgspec") if name in done.stderr]


def test_version_is_printed(run):
    assert run("--version").out.startswith("shardsched 0.")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("", "usage:"),
        ("host", "disable"),
        ("shedule x", "did you mean 'schedule'"),
        ("status --fromat json", "did you mean '--format'"),
        ("status --format jsno", "did you mean 'json'"),
        ("worker --shard a --workers 0", "above 0"),
        ("worker --shard SSD", "not a shard name"),
        ("schedule missing.json", "cannot read missing.json"),
        ("inventory load .", "directory"),
        ("--config-file missing.conf status", "missing.conf"),
        ("--config-file missing.conf serve", "missing.conf"),
    ],
)
def test_bad_input_exits_with_status_2_and_its_cause(run, command, cause):
    ran = run(command)
    assert (ran.status, ran.out) == (2, "")
    assert cause in ran.err


@pytest.mark.parametrize("command", ["status", "db sync", "release a", "host list"])
def test_an_unreachable_database_is_status_3_and_hides_its_password(run, closed_port, command):
    Path("a.conf").write_text(f"[database]\nconnection = mysql+pymysql://u:hunter2@127.0.0.1:{closed_port}/x\n")
    ran = run(f"--config-file a.conf {command}")
    assert ran.status == 3
    assert "cannot reach" in ran.err
    assert "hunter2" not in ran.err
    checked = run("--config-file a.conf config check")
    assert checked.status == 0
    assert "hunter2" not in checked.out


def test_an_unreachable_broker_is_status_3(run, closed_port):
    Path("a.conf").write_text(f"[DEFAULT]\ntransport_url = rabbit://u:hunter2@127.0.0.1:{closed_port}/\n")
    done = subprocess.run([*COMMAND, "--config-file", "a.conf", "release", "a"], capture_output=True, check=False)
    assert done.returncode == 3
    assert done.stderr.splitlines()[-1].startswith(b"error: cannot reach the broker")
    assert all(line.startswith((b"error: ", b"warning: ")) for line in done.stderr.splitlines())
    assert b"hunter2" not in done.stderr


def test_db_sync_can_be_repeated(run):
    assert run("db sync").out.startswith("Created")
    assert "up to date" in run("db sync").out


def test_demo_ignores_the_users_configuration_and_leaves_nothing(run, monkeypatch, tmp_path, closed_port):
    (tmp_path / "shardsched.conf").write_text("not a configuration")
    monkeypatch.setenv("OS_DEFAULT__TRANSPORT_URL", f"rabbit://127.0.0.1:{closed_port}/")
    ran = run("demo")
    assert (ran.status, ran.err) == (0, "")
    assert "Why train-1 was refused" in ran.out
    decisions = run("demo --format json").rows
    assert [each["status"] for each in decisions] == ["placed"] * 4 + ["refused"]
    assert [len({each["host"] for each in decision["placements"]}) for decision in decisions[:2]] == [3, 1]
    assert not (tmp_path / "data").exists()


def test_config_check_shows_every_error(run):
    Path("a.conf").write_text("[router]\ntimeuot = 5\n")
    Path("b.conf").write_text("[filter_scheduler]\n\nenabled_filters = ComputFilter\n")
    ran = run("--config-file a.conf config check --config-file b.conf --format json")
    assert ran.status == 2
    assert [(row["file"], row["line"]) for row in ran.rows] == [("a.conf", 2), ("b.conf", 3)]
    assert "did you mean 'timeout'" in run("--config-file a.conf config check").out


@pytest.mark.usefixtures("fleet")
def test_config_check_leads_with_the_problems_and_hides_the_defaults(run):
    Path("a.conf").write_text(
        "[router]\nroutes = r\ntimeout = 9\n[route:r]\nshard = ssd, default\nzone = az1, az9\nresources = VCPUS\n"
        "flavor = any\n[filter_scheduler]\nram_weight_multiplier = 2\ncpu_weight_multiplier = 1.0\n"
    )
    printed = run("--config-file a.conf config check").out
    assert printed.splitlines()[:3] == [
        "warning: routes: [route:r] zone: 'az9' matches no availability zone; did you mean 'az1'?",
        "warning: routes: [route:r] resources: 'VCPUS' matches no resource class that a host has; did you mean 'VCPU'?",
        "0 errors, 2 warnings.",
    ]
    options = ("timeout", "ram_weight_multiplier", "cpu_weight_multiplier", "history_size", "enabled_filters")
    assert [name for name in options if name in printed] == ["timeout", "ram_weight_multiplier"]
    everything = run("--config-file a.conf config check --all").out
    assert [name for name in options if name not in everything] == []


def test_config_check_shows_changed_settings_of_every_section_and_no_password(run):
    Path("shardsched.conf").write_text(
        "[database]\nmax_pool_size = 17\nconnection_parameters = password=secret\n[status]\nlisten = 127.0.0.1:8999\n"
        "[quota:shop]\nlimits = VCPU:40\n[runtime_class:kata]\noverhead = MEMORY_MB:160\n"
        "[load]\nprometheus_url = http://me:secret@127.0.0.1:9090\nwindow = 60\n"
    )
    rows = [line.split() for line in run("config check").out.splitlines() if line.startswith("  ")]
    assert [row for row in rows if row[0] != "OPTION"] == [
        ["connection_parameters", "(hidden)", "(empty)"],
        ["max_pool_size", "17", "5"],
        ["listen", "127.0.0.1,", "8999", "(unset)"],
        ["prometheus_url", "(hidden)", "(unset)"],
        ["window", "60.0", "3600.0"],
        ["shop", "VCPU:40", "(unset)"],
        ["kata", "MEMORY_MB:160", "(unset)"],
    ]
    assert "secret" not in run("config check --all").out


def test_config_check_warns_of_a_database_that_it_cannot_reach(run):
    Path("shardsched.conf").write_text(f"[database]\nconnection = mysql+pymysql://me@127.0.0.1:{free_port()}/ledger\n")
    ran = run("config check")
    assert ran.status == 0
    assert ran.out.startswith("warning: database: cannot reach the database")
    assert "0 errors, 1 warning." in ran.out


def test_config_check_can_list_every_option(run):
    listed = {line.split()[0] for line in run("config check --all").out.splitlines() if line.startswith("  ")}
    assert {name for opts in get_opts_by_section().values() for name in opts} - listed == set()


def test_a_configuration_warning_is_not_repeated_by_every_command(run):
    Path("shardsched.conf").write_text("[route:spare]\nshard = default\n")
    results = {command: run(command) for command in ("db sync", "config check", "host list", "allocations", "audit")}
    counts = {command: (ran.out + ran.err).count("[route:spare] is not used") for command, ran in results.items()}
    assert counts == {"db sync": 1, "config check": 1, "host list": 0, "allocations": 0, "audit": 0}


def test_config_check_shows_sources_and_creates_no_database(run, tmp_path):
    Path("a.conf").write_text("[shard:ssd]\nram_weight_multiplier = -1\ncpu_weight_multiplier = -1\n")
    assert "[shard:ssd] in a.conf:2" in run("--config-file a.conf config check").out
    assert not (tmp_path / "data").exists()
    run("inventory load", file="aggregates: [{name: fast, metadata: {shard: ssd, 'conf:cpu_weight_multiplier': 3}}]")
    settings = run("--config-file a.conf config check -f json").rows[1]["settings"]
    assert settings["cpu_weight_multiplier"] == {"value": 3.0, "source": "aggregate 'fast'"}
    assert settings["ram_weight_multiplier"]["value"] == -1.0


@pytest.mark.usefixtures("fleet")
@pytest.mark.parametrize("form", ["table", "json"])
def test_a_closed_pipe_ends_a_command_quietly(form):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "host", "list", "-f", form], stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.usefixtures("fleet")
def test_ctrl_c_reports_how_much_of_a_file_was_processed():
    requests = ({"instances": [f"i{number}"], "resources": {"VCPU": 99}} for number in range(3000))
    Path("many.jsonl").write_text("\n".join(map(json.dumps, requests)))
    # A shell starts background jobs with the signal ignored, and children inherit that.
    heed = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    command = [*COMMAND[:2], heed + COMMAND[2], "schedule", "many.jsonl", "-f", "json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        # One call's answers overfill the pipe, so the command cannot finish before the signal.
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=30)
    assert process.returncode == 130
    assert b"1,000 of 3,000 requests had been answered" in errors
    assert b"Traceback" not in errors
