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
    is_default: bool = False  # True if the user did not name the path. An empty default folder causes no warning.


def default_sources(project: str, program: str, *, files: bool, folders: bool) -> list[ConfigSource]:
    """Return the files and folders that an oslo service reads by default.

    `files` and `folders` say whether to include each kind. A service reads the default files only if its command line
    names no file, and the default folders only if it names no folder.
    """
    sources = [ConfigSource(path, is_default=True) for path in cfg.find_config_files(project, program) if files]
    sources += [
        ConfigSource(path, is_folder=True, is_default=True)
        for path in cfg.find_config_dirs(project, program)
        if folders
    ]
    # If the project and the program have the same name, oslo.config finds each path twice.
    return list(dict.fromkeys(sources))


def with_defaults(config_files: Sequence[str], config_dirs: Sequence[str]) -> list[ConfigSource]:
    """Return the sources of a shardsched command, lowest precedence first."""
    defaults = default_sources(PROJECT, PROJECT, files=not config_files, folders=not config_dirs)
    folders = (ConfigSource(folder, is_folder=True) for folder in config_dirs)
    return [*defaults, *map(ConfigSource, config_files), *folders]


def with_nova_scheduler_defaults(given_sources: Sequence[ConfigSource]) -> list[ConfigSource]:
    """Return the sources that nova-scheduler would read, followed by shardsched's default files and folders.

    Default files are read only if `given_sources` has no file, and default folders only if it has no folder.
    """
    has_file = any(not source.is_folder for source in given_sources)
    has_folder = any(source.is_folder for source in given_sources)
    nova_defaults = default_sources("nova", "nova-scheduler", files=not has_file, folders=not has_folder)
    shardsched_defaults = default_sources(PROJECT, PROJECT, files=not has_file, folders=not has_folder)
    return [*nova_defaults, *given_sources, *shardsched_defaults]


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
