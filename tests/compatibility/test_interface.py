"""The first release's public names, configuration files and example plugins work with the current code."""

import re
import subprocess
import sys

import pytest

from compatibility.answers import find_differences
from compatibility.command_line import CommandLine
from compatibility.installations import CHECKOUT, Installation, pip_install


def parse_interface(text):
    """Return a (section, owner, name) for each name in docs/interface.md. A method's name is its signature."""
    names = set()
    for section, block in re.findall(r"^## ([^\n]*)\n\n```text\n(.*?)\n```", text, re.MULTILINE | re.DOTALL):
        for line in block.replace("\n    ", " ").splitlines():
            owner, _, members = line.partition(": ")
            names.update((section, owner, name) for name in ["", *members.split()])
    return names


def test_every_public_name_and_signature_still_exists(old_source):
    old_names = parse_interface((old_source / "docs/interface.md").read_text())
    listing = subprocess.check_output([sys.executable, "-I", CHECKOUT / "tools/list_interface.py"], text=True)
    assert len({section for section, _, _ in old_names}) == 8
    names = parse_interface(listing)
    # The old page repeats --format for each command. Today's marks the commands that lack it with "(no --format)".
    commands = {owner for section, owner, _ in names if section == "Commands"}
    with_format = {command for command in commands if ("Commands", command, "(no") not in names}
    names |= {("Commands", command, flag) for command in with_format for flag in ("--format", "-f")}
    assert old_names - names == set()


@pytest.mark.parametrize("name", ["shardsched.conf", "stacking.conf", "shardsched.conf.sample"])
def test_configuration_files_give_the_same_settings(old, current, old_source, tmp_path, name):
    # The sample has every option as a comment. Those that have a default are turned into settings.
    # The example's broker and database are left out, because `config check` would connect to them.
    text = re.sub(r"(?m)^#(?!transport_url|connection =)(\w+ =(?! <))", r"\1", (old_source / "etc" / name).read_text())
    (tmp_path / name).write_text(text)
    options = ["--config-file", tmp_path / name, "--config-dir", old_source / "etc/shardsched.conf.d"]
    old_result, result = (version.run(*options, "config", "check", "--format", "json") for version in (old, current))
    assert (old_result.status, result.status) == (0, 0), result.err
    assert {"gpu", "ssd"} <= {row.get("shard") for row in old_result.rows}
    assert find_differences(old_result.rows, result.rows) == []


def test_a_kube_scheduler_configuration_is_imported_in_the_same_way(old, current, old_source):
    arguments = ["config", "import", old_source / "etc/kube-scheduler.yaml", "--format", "json"]
    old_sections, sections = (
        [row for row in version.run(*arguments).rows if "section" in row] for version in (old, current)
    )
    assert sections == old_sections != []


def test_the_sample_files_are_scheduled_on_the_same_shards(old, current, old_source, tmp_path):
    def schedule_samples(version, folder):
        cli = CommandLine(version, folder, (old_source / "etc/shardsched.conf").read_text())
        cli.override(f"[database]\nconnection = sqlite:///{folder}/ledger.db\n")
        cli.options += ["--config-dir", old_source / "etc/shardsched.conf.d"]
        cli("inventory load", old_source / "etc/fleet.yaml")
        decisions = cli("schedule", old_source / "etc/requests.jsonl")
        return {"shards": [decision["shard"] for decision in decisions], "fleet": cli("inventory dump")}

    assert find_differences(schedule_samples(old, tmp_path / "old"), schedule_samples(current, tmp_path / "new")) == []


def test_the_example_plugins_take_effect(old_source, tmp_path):
    example = old_source / "examples/rack-plugins"
    pip_install(example, tmp_path / "site")
    config = f"{(example / 'racks.conf').read_text()}[database]\nconnection = sqlite:///{tmp_path}/ledger.db\n"
    with Installation(sys.executable, tmp_path, plugins=tmp_path / "site") as installation:
        cli = CommandLine(installation, tmp_path, config)
        cli("inventory load", example / "fleet.csv")
        cli("schedule", example / "requests.jsonl")
        # Without the plugins, every instance would be in the default shard, and `web` would be on `warm`.
        jobs = {"job-1": "batch-1", "job-2": "batch-1", "job-3": "batch-2"}
        assert cli.hosts_by_instance() == {"web": "cool", "db": "warm"} | jobs
