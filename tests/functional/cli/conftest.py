import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from shardsched.cli.main import main

FLEET = """\
hosts:
  - {name: small, resources: {VCPU: 4, MEMORY_MB: 8192}, labels: {rack: r1}}
  - {name: large, resources: {VCPU: {total: 8, allocation_ratio: 2}, MEMORY_MB: 65536}, traits: [CUSTOM_A]}
  - {name: ssd-1, resources: {VCPU: 8, MEMORY_MB: 8192}}
aggregates:
  - {name: fast, hosts: [ssd-1], metadata: {shard: ssd, availability_zone: az1}}
"""
CONFIGURATION = "[router]\nroutes = ssd\n[route:ssd]\nflavor = ssd.*\nshard = ssd\nfallback = default\n"


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command as a user with an empty home would. `file` is written and becomes its last argument."""
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.chdir(tmp_path)

    def run(command, *arguments, file=None):
        if file is not None:
            Path("input").write_text(file if isinstance(file, str) else "\n".join(map(json.dumps, file)))
            arguments = (*arguments, "input")
        status = main([*command.split(), *arguments])
        return CommandResult(status, *capsys.readouterr())

    return run


@pytest.fixture
def fleet(run, tmp_path):
    """Three hosts in two shards, and a route in the user's default configuration file."""
    (tmp_path / "shardsched.conf").write_text(CONFIGURATION)
    assert run("inventory load", file=FLEET).status == 0
