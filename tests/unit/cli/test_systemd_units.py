"""The shipped systemd units run commands that exist, with flags that those commands take."""

import configparser
import shlex
from pathlib import Path

import pytest

from shardsched.cli.parser.commands import parse

UNITS = Path(__file__).resolve().parents[3] / "etc" / "systemd"


def arguments_of(path):
    unit = configparser.ConfigParser(interpolation=None, strict=False)
    unit.read(path)
    program, *arguments = shlex.split(unit["Service"]["ExecStart"].replace("${WORKERS}", "2").replace("%i", "gpu"))
    assert program == "shardsched"
    return parse(arguments)


@pytest.mark.parametrize("path", sorted(UNITS.glob("*.service")), ids=lambda path: path.name)
def test_a_units_command_line_is_valid(path):
    assert vars(arguments_of(path))


def test_the_timer_has_a_service_that_applies_a_limited_levelling():
    arguments = arguments_of((UNITS / "shardsched-level.timer").with_suffix(".service"))
    assert (UNITS / "shardsched-level.timer").is_file()
    assert (arguments.level, arguments.apply, arguments.limit) == (True, True, 10)
