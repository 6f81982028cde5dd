"""Finds and reads the configuration files and environment variables."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Final

from oslo_config import cfg

from shardsched.conf.parsing.ini import Block, Entry
from shardsched.conf.parsing.problems import Location, Problem
from shardsched.model import limits
from shardsched.model.errors import suggestion

PROJECT: Final = "shardsched"


def find_files(config_files: Sequence[str], config_dirs: Sequence[str], problems: list[Problem]) -> list[str]:
    """Return the files to read, lowest precedence first.

    As in any oslo service, `config_files` replaces the default file and `config_dirs` replaces the default folder.
    """
    files = [] if config_files else cfg.find_config_files(PROJECT, PROJECT)[:1]
    for folder in [] if config_dirs else cfg.find_config_dirs(PROJECT, PROJECT)[:1]:
        files += _list_conf_files(folder, problems, may_be_empty=True)
    # Unlike Path.expanduser, os.path.expanduser does not raise for an unknown user.
    files += map(os.path.expanduser, config_files)
    for folder in map(os.path.expanduser, config_dirs):
        files += _list_conf_files(folder, problems)
    return files


def read_file(file: str, problems: list[Problem]) -> bytes:
    """Return the file's content. If it cannot be read, add an error to `problems` and return no bytes."""
    try:
        with Path(file).open("rb") as stream:
            data = stream.read(limits.FILE_BYTES + 1)
    except IsADirectoryError:
        message = "this is a folder; pass it with --config-dir"
    except FileNotFoundError:
        message = f"there is no such file{_suggest_path(file)}"
    except OSError as error:
        message = f"cannot read this file: {error.strerror}"
    else:
        if len(data) <= limits.FILE_BYTES:
            return data
        message = f"this file is over the limit of {limits.FILE_BYTES // 2**20} MB"
    problems.append(Location(file).error(message))
    return b""


def read_environment() -> Iterator[Block]:
    """Yield a block for each `OS_SECTION__OPTION` environment variable."""
    for name, text in sorted(os.environ.items()):
        if match := re.fullmatch(r"OS_(.+?)__(.+)", name):
            location = Location(f"${name}")
            header = "DEFAULT" if match[1] == "DEFAULT" else match[1].lower()
            yield Block(header, location, [Entry(match[2].lower(), text.strip(), location)])


def _list_conf_files(folder: str, problems: list[Problem], *, may_be_empty: bool = False) -> list[str]:
    try:
        paths = [path for path in Path(folder).iterdir() if path.suffix == ".conf" and not path.name.startswith(".")]
    except NotADirectoryError:
        message = "this is a file; pass it with --config-file"
    except FileNotFoundError:
        message = f"there is no such folder{_suggest_path(folder)}"
    except OSError as error:
        message = f"cannot read this folder: {error.strerror}"
    else:
        if not paths and not may_be_empty:
            problems.append(Location(folder).warning("this folder has no *.conf file, so it sets nothing"))
        return sorted(map(str, paths))
    problems.append(Location(folder).error(message))
    return []


def _suggest_path(path: str) -> str:
    try:
        return suggestion(Path(path).name, (sibling.name for sibling in Path(path).parent.iterdir()))
    except OSError:
        return ""
