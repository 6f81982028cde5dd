"""Finds and reads the configuration files and environment variables."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Final, NamedTuple

from oslo_config import cfg

from shardsched.conf.parsing.ini import Block, Entry
from shardsched.conf.parsing.problems import Location, Problem
from shardsched.model import limits
from shardsched.model.errors import suggestion

PROJECT: Final = "shardsched"


class ConfigSource(NamedTuple):
    """A configuration file, or a folder of such files."""

    path: str
    is_folder: bool = False
    is_default: bool = False  # A default folder may be empty.


def default_sources(project: str, program: str, *, files: bool, folders: bool) -> list[ConfigSource]:
    """Return the files and folders that an oslo service reads by default.

    `files` and `folders` select the kinds to return. A service uses the defaults of a kind only if its command line
    names none of that kind.
    """
    found = [ConfigSource(path, is_default=True) for path in cfg.find_config_files(project, program) if files]
    found += [
        ConfigSource(path, is_folder=True, is_default=True)
        for path in cfg.find_config_dirs(project, program)
        if folders
    ]
    # If the project and the program have the same name, oslo.config finds each path twice.
    return list(dict.fromkeys(found))


def with_defaults(config_files: Sequence[str], config_dirs: Sequence[str], last: Sequence[str]) -> list[ConfigSource]:
    """Return the sources of a shardsched command, lowest precedence first."""
    defaults = default_sources(PROJECT, PROJECT, files=not config_files, folders=not config_dirs)
    folders = (ConfigSource(folder, is_folder=True) for folder in config_dirs)
    return [*defaults, *map(ConfigSource, config_files), *folders, *map(ConfigSource, last)]


def with_nova_scheduler_defaults(named: Sequence[ConfigSource]) -> list[ConfigSource]:
    """Return the sources that nova-scheduler would read, followed by shardsched's default files and folders.

    Default files are read only if `named` has no file, and default folders only if it has no folder.
    """
    unnamed = {"files": all(it.is_folder for it in named), "folders": not any(it.is_folder for it in named)}
    nova_defaults = default_sources("nova", "nova-scheduler", **unnamed)
    return [*nova_defaults, *named, *default_sources(PROJECT, PROJECT, **unnamed)]


def list_files(sources: Sequence[ConfigSource], problems: list[Problem]) -> list[str]:
    files = []
    for source in sources:
        # Unlike Path.expanduser, os.path.expanduser does not raise for an unknown user.
        path = os.path.expanduser(source.path)  # noqa: PTH111
        files += _list_conf_files(path, problems, may_be_empty=source.is_default) if source.is_folder else [path]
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


def read_flags(flags: Mapping[str, str]) -> Iterator[Block]:
    """Yield a block for each [DEFAULT] option that the command line sets."""
    for name, text in flags.items():
        location = Location(f"--{name.replace('_', '-')}")
        yield Block("DEFAULT", location, [Entry(name, text, location)])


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
